"""`QTensor`: an array in a narrow format."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from fpmix_kernels.arrays import Shape, Shaped
from fpmix_kernels.formats.dtypes import dtype_name
from fpmix_kernels.formats.table import FORMATS
from fpmix_kernels.formats.tiles import Block
from fpmix_kernels.pickling import pickled_as

S = TypeVar("S", bound=Shaped)


class Cast(NamedTuple):
    """How one array is narrowed. The tiles lie along its last axis."""

    format: str
    block: Block = None


@pickled_as("fpmix.config._QTensor")
@dataclasses.dataclass(frozen=True, eq=False)
class QTensor(Generic[S]):
    """An FP8 array whose values are `data * scale`. It is a pytree, and unpacks into its three fields."""

    data: S
    """float8_e4m3fn or float8_e5m2."""
    scale: S
    """float32: a scalar, or one per tile."""
    block: Block = None
    """The tile of the last two axes that shares a scale; `None` for the whole array."""

    def __iter__(self) -> Iterator[Any]:
        return iter((self.data, self.scale, self.block))


# The cast of an array and that of its transpose, or `None` for one that is not wanted.
Sides: TypeAlias = tuple[QTensor[S] | None, QTensor[S] | None]


@dataclasses.dataclass(frozen=True, eq=False)
class LaidOut(QTensor[S]):
    """A matrix on its way from a cast to cuBLASLt. It never reaches the user."""

    blas_scale: S | None = None
    """The scales again, as cuBLASLt reads them."""


def operand(data: S, scale: S, block: Block, blas_scale: S | None) -> QTensor[S]:
    return QTensor(data, scale, block) if blas_scale is None else LaidOut(data, scale, block, blas_scale)


def blas_scale_of(q: QTensor[S]) -> S | None:
    return q.blas_scale if isinstance(q, LaidOut) else None


def format_of(data: Shaped) -> str:
    """The name of the format that has such codes."""
    stored_as = dtype_name(data.dtype)
    names = [name for name, format in FORMATS.items() if format.dtype_name == stored_as]
    if len(names) > 1:
        raise TypeError(f"{' and '.join(names)} are both stored as {stored_as}. Give each format a type of its own.")
    if names:
        return names[0]
    choices = " or ".join(format.dtype_name for format in FORMATS.values())
    raise TypeError(f"a QTensor's data must be {choices}, not {data.dtype}. Make it with quantize.")


def value_shape(data: Shaped) -> Shape:
    """The shape of the array that these codes stand for."""
    packing = FORMATS[format_of(data)].packing
    return data.shape if packing == 1 else (*data.shape[:-1], data.shape[-1] * packing)
