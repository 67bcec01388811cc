"""The parameter shapes that the optimizer benchmarks share."""

import numpy as np

Shapes = list[tuple[int, ...]]


def transformer(width: int = 512) -> Shapes:
    """100 tensors; 29M parameters at the default width, and 10 times that at 1,620."""
    matrices = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    vectors = [(3 * width,), (4 * width,), *[(width,)] * 6]
    return [(7 * width, width), (width, 7 * width), (width,), (width,), *(matrices + vectors) * 8]


RECIPES = ("tensorwise", "rowwise", "blockwise", "mxfp8")

TINY: Shapes = [(16, 16)] * 2000


def arrays(shapes: Shapes, seed: int, scale: float = 1.0) -> list[np.ndarray]:
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape, np.float32) * np.float32(scale) for shape in shapes]
