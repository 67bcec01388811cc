"""Casts to and from FP8, and the product of two FP8 matrices."""

from collections.abc import Callable
from typing import Any

from fpmix_kernels.backends.portable.scaling import Array, flushed, inverse_scale, product
from fpmix_kernels.formats import FORMATS, Block, QTensor, as_matrices, grid_shape

_INFINITY_BITS = 0x7F800000


def quantize(xp: Any, x: Array, format: str, block: Block, scale: Array | None) -> QTensor:
    x = xp.astype(x, xp.float32)
    if scale is None:
        scale = _scales_of(xp, x, format, block)
    else:
        usable = ((scale.view(xp.int32) & 0x7FFFFF) == 0) & xp.isfinite(inverse_scale(xp, scale))
        scale, x = xp.where(usable, scale, xp.nan), xp.where(xp.isfinite(x), x, xp.nan)
    return QTensor(_codes(xp, x, _spread(xp, 1.0 / scale, x.shape, block), format), scale, block)


def quantize_sides(
    xp: Any,
    x: Array,
    format: str,
    block: Block,
    scale: Array | None,
    straight: bool,
    transposed: bool,
    settle: Callable[[Array], Array] = lambda codes: codes,
) -> tuple[Any, Any]:
    """The `QTensor` of `x` and that of its transpose, or `None` for one that is not wanted.

    Only the codes are transposed, which are the fewest bytes. `settle` sees all of them while they lie as `x` does.
    """
    first = second = None
    is_square = block in (None, (128, 128))
    if straight or (transposed and is_square):
        q = quantize(xp, x, format, block, scale)
        first = QTensor(settle(q.data), q.scale, block)
    if first is not None and transposed and is_square:
        second = QTensor(first.data.mT, first.scale if block is None else first.scale.mT, block)
    elif transposed:
        x = xp.astype(x, xp.float32)
        scale = _scales_of(xp, x.mT, format, block)
        second = QTensor(settle(_codes(xp, x, _spread(xp, 1.0 / scale, x.mT.shape, block).mT, format)).mT, scale, block)
    return first if straight else None, second


def rounded_to_odd(xp: Any, x: Array) -> Array:
    """The upper 16 bits of float32 `x`, of which the last is set if any lower one is.

    As a bfloat16 this has the same FP8 codes and scales as `x`. Rounded to nearest, it could land on a tie.
    """
    bits = x.view(xp.int32)
    return xp.astype(((bits & 0xFFFF) + 0xFFFF | bits) >> 16, xp.int16)


def _scales_of(xp: Any, x: Array, format: str, block: Block) -> Array:
    """A value that is not finite makes its tile's scale NaN, and so its own code."""
    return scale_for(xp, _tile_max(xp, x.view(xp.int32) & 0x7FFFFFFF, block), format)


def _codes(xp: Any, x: Array, inverse: Array, format: str) -> Array:
    dtype, largest = getattr(xp, FORMATS[format].dtype_name), 1.75 * 2 ** FORMATS[format].top
    return xp.astype(xp.clip(flushed(xp, x) * inverse, -largest, largest), dtype)


def scale_for(xp: Any, amax: Array, format: str) -> Array:
    """The smallest power of two that brings `amax`, a magnitude's bits, within the format's range."""
    # The addition carries into the exponent if the mantissa exceeds 1.75.
    exponent = ((xp.clip(amax, None, _INFINITY_BITS) + 0x1FFFFF) >> 23) - FORMATS[format].top
    scale = (xp.clip(exponent, 1, None) << 23).view(xp.float32)
    return xp.where(amax >= _INFINITY_BITS, xp.nan, xp.where(amax < 1 << 23, 1.0, scale))


def dequantize(xp: Any, q: QTensor, dtype: Any) -> Array:
    return xp.astype(product(xp, xp.astype(q.data, xp.float32), _spread(xp, q.scale, q.data.shape, q.block)), dtype)


def matmul_nt(xp: Any, a: QTensor, b: QTensor, dtype: Any) -> Array:
    # FP8 times a power of two is exact even in bfloat16, so no device's reduced precision rounds it.
    return xp.astype(dequantize(xp, a, xp.float32) @ dequantize(xp, b, xp.float32).T, dtype)


def times_scales(xp: Any, sums: Array, a_scale: Array, b_scale: Array) -> Array:
    """The sums of products of codes, times both scales.

    Either scale alone, or the two multiplied, may leave float32's range where the result does not. So each is
    applied in two halves.
    """
    a_half, b_half = ((((s.view(xp.int32) >> 23 & 0xFF) + 127) >> 1 << 23).view(xp.float32) for s in (a_scale, b_scale))
    return sums * (a_half * b_half) * ((a_scale / a_half) * (b_scale / b_half))


def _tile_max(xp: Any, magnitudes: Array, block: Block) -> Array:
    """As integers, magnitudes keep their order and NaN comes last, so a maximum cannot lose one."""
    grid = grid_shape(magnitudes.shape, block)
    if 0 in magnitudes.shape:
        return xp.broadcast_to(xp.sum(magnitudes, dtype=xp.int32), grid)
    if block is None:
        return xp.max(magnitudes)
    return xp.amax(tiled(xp, magnitudes, block), (-3, -1)).reshape(grid)


def tiled(xp: Any, x: Array, block: tuple[int, int]) -> Array:
    """`x` padded with zeros, as (..., tiles down, tile height, tiles across, tile width)."""
    _, rows, columns = as_matrices(x.shape)
    (down, across), width = grid_shape((rows, columns), block), columns if block[1] == -1 else block[1]
    x = x.reshape(*x.shape[:-2], rows, columns)
    x = xp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, down * block[0] - rows), (0, across * width - columns)])
    return x.reshape(*x.shape[:-2], down, block[0], across, width)


def _spread(xp: Any, grid: Array, shape: Any, block: Block) -> Array:
    """Each tile's value, in a shape that broadcasts to `shape`."""
    if block is None or block[1] == -1:
        return grid
    grid = xp.repeat(grid, block[1], -1)[..., : shape[-1]]
    return grid if block[0] == 1 or len(shape) < 2 else xp.repeat(grid, block[0], -2)[..., : shape[-2], :]
