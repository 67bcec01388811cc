"""The FP8 formats and tiles, `QTensor`, and the checks on them that both frameworks share."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fpmix_kernels import abi
from fpmix_kernels.pickling import pickled_as
from fpmix_kernels.scale_rule import LARGEST_SCALE, SMALLEST_SCALE


class Format(NamedTuple):
    dtype_name: str
    top: int
    """The largest value is 1.75 * 2**top."""
    code: int
    """Its name in the C ABI."""


FORMATS = {"e4m3": Format("float8_e4m3fn", 8, abi.E4M3), "e5m2": Format("float8_e5m2", 15, abi.E5M2)}
FLOATS = {"float32": abi.F32, "bfloat16": abi.BF16, "float16": abi.F16}

Block = tuple[int, int] | None
BLOCKS: tuple[Block, ...] = (None, (1, -1), (1, 32), (1, 128), (128, 128))


@pickled_as("fpmix.config._QTensor")
@dataclasses.dataclass(frozen=True, eq=False)
class QTensor:
    """An FP8 array whose values are `data * scale`. It is a pytree, and unpacks into its three fields."""

    data: Any
    """float8_e4m3fn or float8_e5m2."""
    scale: Any
    """float32: a scalar, or one per tile."""
    block: Block = None
    """The tile of the last two axes that shares a scale; `None` for the whole array."""

    def __iter__(self) -> Iterator[Any]:
        return iter((self.data, self.scale, self.block))


@dataclasses.dataclass(frozen=True, eq=False)
class LaidOut(QTensor):
    """A matrix on its way from a cast to cuBLASLt. It never reaches the user."""

    blas_scale: Any = None
    """The scales again, as cuBLASLt reads them."""


def operand(data: Any, scale: Any, block: Block, blas_scale: Any) -> QTensor:
    return QTensor(data, scale, block) if blas_scale is None else LaidOut(data, scale, block, blas_scale)


def blas_scale_of(q: QTensor) -> Any:
    return q.blas_scale if isinstance(q, LaidOut) else None


def dtype_name(dtype: Any) -> str:
    """Of either framework's dtype, or scalar type."""
    return dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")


def as_format(argument: str, value: Any) -> str:
    if not isinstance(value, str) or value not in FORMATS:
        raise ValueError(f"{argument}={value!r} is not an FP8 format. Choose from: 'e4m3', 'e5m2'.")
    return value


def format_of(data: Any) -> str:
    for name, format in FORMATS.items():
        if dtype_name(data.dtype) == format.dtype_name:
            return name
    raise TypeError(f"a QTensor's data must be float8_e4m3fn or float8_e5m2, not {data.dtype}. Make it with quantize.")


def as_block(block: Any, shape: Sequence[int]) -> Block:
    block = tuple(block) if isinstance(block, list) else block
    if block not in BLOCKS:
        raise ValueError(f"block={block!r} is not a supported tile. Choose from: {', '.join(map(str, BLOCKS))}.")
    if block is not None and not shape:
        raise ValueError(f"block={block} needs an array with at least one axis. For a scalar, use block=None.")
    return block


def as_tile(block: Block) -> tuple[int, int]:
    """As the C ABI takes it, where 0 spans an axis."""
    return (0, 0) if block is None else (block[0], max(block[1], 0))


def has_scales_along_rows(block: Block) -> bool:
    """Whether a row has several scales, which a product must then apply as it sums."""
    return block is not None and block[1] != -1


def as_block_of_tile(tile: Sequence[int]) -> Block:
    return (tile[0], tile[1] or -1) if tile[0] else None


def as_matrices(shape: Sequence[int]) -> tuple[int, int, int]:
    """The count, rows and columns of the matrices in an array. A vector is one row."""
    *batch, rows, columns = (1, 1, *shape)
    return math.prod(batch), rows, columns


def described(
    q: QTensor, data: int | None = None, scale: int | None = None, blas_scale: int | None = None
) -> abi.QTensor:
    """As the C ABI takes it, with its arrays at these addresses."""
    code = FORMATS[format_of(q.data)].code
    return abi.QTensor(data, scale, code, *as_matrices(q.data.shape), *as_tile(q.block), blas_scale)


def transposed_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2])


def grid_shape(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    """The shape of the scales."""
    if block is None:
        return ()
    tiles = (*[1] * len(shape), *block)[-len(shape) :]
    return tuple(1 if tile == -1 else (size + tile - 1) // tile for size, tile in zip(shape, tiles, strict=True))


def blas_scale_layout(shape: Sequence[int], block: Block) -> tuple[tuple[int, ...], str]:
    """The shape and dtype of a matrix's scales as cuBLASLt reads them, if it has scales along its rows."""
    down, across = grid_shape(shape, (128, 128))
    if block == (1, 32):
        return (down, across, 32, 4, 4), "uint8"
    return (across, down * 128) if block == (1, 128) else (down, (across + 3) // 4 * 4), "float32"


def check_float(argument: str, dtype: Any) -> None:
    if dtype_name(dtype) not in FLOATS:
        raise TypeError(f"{argument} must be float32, bfloat16 or float16, not {dtype_name(dtype)}.")


def check_quantize(x: Any, format: Any, block: Any, scale: Any, with_transpose: bool) -> Block:
    """Returns the block, as a tuple."""
    check_float("x", x.dtype)
    as_format("format", format)
    block = as_block(block, x.shape)
    if with_transpose and (x.ndim < 2 or scale is not None):
        raise ValueError("with_transpose needs an x of at least two axes, and chooses its own scales: drop scale=.")
    if scale is not None:
        _check_grid("scale", scale, x.shape, block)
    return block


def check_scale_values(scale: np.ndarray) -> None:
    """NaN passes: it is what a tile with a non-finite value gets."""
    usable = (np.frexp(scale)[0] == 0.5) & (scale >= SMALLEST_SCALE) & (scale <= LARGEST_SCALE)
    if (bad := scale[~(usable | np.isnan(scale))]).size:
        raise ValueError(
            f"scale must be a power of two from 2**-126 to 2**126, not {bad[0]}. Round it up to one, or leave it out."
        )


def check_qtensor(argument: str, q: Any) -> Block:
    """Returns the block, as a tuple."""
    if not isinstance(q, QTensor):
        raise TypeError(f"{argument} must be a QTensor, not {type(q).__name__}. Make it with quantize.")
    format_of(q.data)
    block = as_block(q.block, q.data.shape)
    if dtype_name(getattr(q.scale, "dtype", type(q.scale))) != "float32":
        raise TypeError(f"{argument}.scale must be a float32 array, not {q.scale!r}.")
    _check_grid(f"{argument}.scale", q.scale, q.data.shape, block)
    return block


def check_matmul(a: Any, b: Any) -> None:
    blocks = check_qtensor("a", a), check_qtensor("b", b)
    if a.data.ndim != 2 or b.data.ndim != 2 or a.data.shape[1] != b.data.shape[1]:
        raise ValueError(
            f"matmul_nt takes a[M, K] and b[N, K], not {tuple(a.data.shape)} and {tuple(b.data.shape)}. "
            "Quantise the transpose of a right-hand matrix; for a batch, use vmap."
        )
    if format_of(a.data) == format_of(b.data) == "e5m2":
        raise ValueError("FP8 hardware has no product of two e5m2 formats. Quantise one operand as 'e4m3'.")
    if {as_tile(blocks[0])[1], as_tile(blocks[1])[1]} == {32, 128}:
        raise ValueError(f"the tiles of a, {a.block}, and of b, {b.block}, differ along K. Give both the same width.")


def _check_grid(argument: str, scale: Any, shape: Sequence[int], block: Block) -> None:
    if tuple(scale.shape) != grid_shape(shape, block):
        raise ValueError(
            f"{argument} has shape {tuple(scale.shape)}, but an array of shape {tuple(shape)} with block={block} "
            f"needs {grid_shape(shape, block)}."
        )
