"""How an optimizer's low-bit state is cut into blocks that share a scale. A block never leaves its row."""

import functools
import math
from collections.abc import Sequence

from fpmix_kernels.arrays import Shape

BLOCK = 128
# Smaller tensors, and vectors, would save next to nothing, and are often the sensitive ones.
LEAST_SIZE = 4096


def is_large(shape: Sequence[int]) -> bool:
    return len(shape) > 1 and math.prod(shape) >= LEAST_SIZE


def leading_axes(shape: Sequence[int]) -> int:
    """How many axes count the rows. A row takes in the last axes until it fills a block, but never the first."""
    count = len(shape) - 1
    while count > 1 and math.prod(shape[count:]) < BLOCK:
        count -= 1
    return max(count, 0)


@functools.lru_cache(maxsize=4096)
def as_rows(shape: Shape, scale_shape: Shape | None = None) -> tuple[int, int]:
    """The rows and columns of a parameter. The shape of its scales decides, if it has any."""
    count = leading_axes(shape) if scale_shape is None else len(scale_shape) - 1
    return math.prod(shape[:count]), math.prod(shape[count:])


def scale_shape(shape: Sequence[int], leading: int | None = None) -> Shape:
    """One scale for each block. A shard is given the `leading` axes of the whole."""
    leading = leading_axes(shape) if leading is None else leading
    return (*shape[:leading], (math.prod(shape[leading:]) + BLOCK - 1) // BLOCK)
