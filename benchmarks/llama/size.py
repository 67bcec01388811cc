"""The model's size and its batch, for both frameworks."""

from typing import NamedTuple

import numpy as np

ROTARY_BASE, NORM_EPSILON, INIT_DEVIATION = 500_000.0, 1e-5, 0.02
LEARNING_RATE, WEIGHT_DECAY = 1e-4, 0.01


class Size(NamedTuple):
    """The defaults are Llama 3.2 1B's blocks, with a smaller vocabulary and a head of its own."""

    width: int = 2048
    hidden: int = 8192
    layers: int = 16
    heads: int = 32
    key_heads: int = 8
    vocabulary: int = 32768
    batch: int = 8
    context: int = 2048

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    @property
    def products(self) -> int:
        """How many products of forward have a weight."""
        return 7 * self.layers + 1

    @property
    def parameters(self) -> int:
        attention = 2 * self.width + 2 * self.key_heads * self.head_width
        block = self.width * (attention + 3 * self.hidden + 2)
        return self.layers * block + self.width * (2 * self.vocabulary + 1)

    def tokens(self) -> np.ndarray:
        """A batch, in which each token but the last predicts the next."""
        return np.random.default_rng(0).integers(self.vocabulary, size=(self.batch, self.context + 1), dtype=np.int32)

    def angles(self, length: int) -> np.ndarray:
        """The rotary embedding's, for each position and pair of features."""
        frequencies = ROTARY_BASE ** (-np.arange(0, self.head_width, 2) / self.head_width)
        return np.outer(np.arange(length), frequencies).astype(np.float32)


TINY = Size(width=32, hidden=64, layers=1, heads=2, key_heads=1, vocabulary=64, batch=2, context=16)
