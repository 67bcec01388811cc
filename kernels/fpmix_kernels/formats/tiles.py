"""Tiles: the parts of an array that share a scale."""

import math
from collections.abc import Sequence

from fpmix_kernels.arrays import Shape

# A tile of the last two axes, in which -1 spans a row. `None` is the whole array.
Block = tuple[int, int] | None


def tile_width(block: Block) -> int:
    """How many of a row's values share a scale, or 0 if all do."""
    return 0 if block is None else max(block[1], 0)


def has_scales_along_rows(block: Block) -> bool:
    """Whether a row has several scales, which a product must then apply as it sums."""
    return block is not None and block[1] != -1


def is_square(block: Block) -> bool:
    """Whether a matrix and its transpose have the same tiles, and so the same codes."""
    return block is None or block[0] == block[1]


def as_matrices(shape: Sequence[int]) -> tuple[int, int, int]:
    """The count, rows and columns of the matrices in an array. A vector is one row."""
    *batch, rows, columns = (1, 1, *shape)
    return math.prod(batch), rows, columns


def side_shapes(shape: Sequence[int], straight: bool, transposed: bool) -> list[Shape]:
    """The shapes of those that are wanted, of an array and its transpose."""
    shapes = [tuple(shape)] if straight else []
    if transposed:
        shapes.append((*shape[:-2], shape[-1], shape[-2]))
    return shapes


def grid_shape(shape: Sequence[int], block: Block) -> Shape:
    """The shape of the scales."""
    if block is None:
        return ()
    tiles = (*[1] * len(shape), *block)[-len(shape) :]
    return tuple(1 if tile == -1 else (size + tile - 1) // tile for size, tile in zip(shape, tiles, strict=True))
