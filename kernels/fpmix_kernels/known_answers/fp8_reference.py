"""FP8 as the manual defines it, in float64. It shares no arithmetic with any back end."""

import ml_dtypes
import numpy as np

from fpmix_kernels.formats import Block, QTensor

DTYPES = {"e4m3": np.dtype(ml_dtypes.float8_e4m3fn), "e5m2": np.dtype(ml_dtypes.float8_e5m2)}
_SMALLEST_NORMAL = 2.0**-126


def flushed(x: np.ndarray) -> np.ndarray:
    """As float64, with float32's subnormals as zeros."""
    x = x.astype(np.float64)
    return np.where(np.abs(x) < _SMALLEST_NORMAL, 0, x)


def tile_max(x: np.ndarray, block: Block) -> np.ndarray:
    if block is None:
        return np.asarray(x.max())
    for axis, size in zip((-2, -1), _tile(block, x.shape), strict=True):
        x = np.maximum.reduceat(x, np.arange(0, x.shape[axis], size), axis)
    return x


def spread(grid: np.ndarray, block: Block, shape: tuple[int, ...]) -> np.ndarray:
    """Each value's entry in a grid of tiles."""
    if block is None:
        return grid
    height, width = _tile(block, shape)
    return grid.repeat(height, -2)[..., : shape[-2], :].repeat(width, -1)[..., : shape[-1]]


def _tile(block: tuple[int, int], shape: tuple[int, ...]) -> tuple[int, int]:
    return block[0], shape[-1] if block[1] == -1 else block[1]


def quantize(x: np.ndarray, format: str, block: Block, scale: np.ndarray | None = None) -> QTensor:
    x, largest = flushed(x), float(ml_dtypes.finfo(DTYPES[format]).max)
    if scale is None:
        amax = tile_max(np.abs(x), block)
        fraction, exponent = np.frexp(amax / largest)
        power = np.ldexp(1.0, exponent - (fraction == 0.5))
        scale = np.select([~np.isfinite(amax), amax == 0], [np.nan, 1], np.maximum(power, _SMALLEST_NORMAL))
    values = np.where(np.isfinite(x), np.clip(x / spread(scale, block, x.shape), -largest, largest), np.nan)
    return QTensor(values.astype(np.float32).astype(DTYPES[format]), scale.astype(np.float32), block)


def dequantize(q: QTensor) -> np.ndarray:
    return flushed(q.data.astype(np.float64) * spread(q.scale, q.block, q.data.shape))
