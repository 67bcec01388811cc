"""Scales as cuBLASLt reads them: `blas_scale` in `abi.h`."""

from typing import Any

from fpmix_kernels.backends.portable.scaling import Array
from fpmix_kernels.formats import QTensor, blas_scale_layout


def laid_out(xp: Any, q: QTensor) -> Array:
    """Those of a matrix with several scales in each row. The padding is ones."""
    shape, _ = blas_scale_layout(q.data.shape, q.block)
    if q.block == (128, 128):
        return _padded(xp, q.scale, *shape)
    if q.block == (1, 128):
        return _padded(xp, q.scale.T, *shape)
    down, across = shape[:2]
    bits = _padded(xp, q.scale, down * 128, across * 4).view(xp.int32)
    # As UE8M0, a power of two is its exponent field, and all else is NaN.
    exponents = xp.astype(xp.where((bits < 0) | ((bits & 0x7FFFFF) != 0), 0xFF, bits >> 23), xp.uint8)
    return xp.permute_dims(exponents.reshape(down, 4, 32, across, 4), (0, 3, 2, 1, 4))


def _padded(xp: Any, scale: Array, rows: int, columns: int) -> Array:
    return xp.pad(scale, [(0, rows - scale.shape[0]), (0, columns - scale.shape[1])], constant_values=1)
