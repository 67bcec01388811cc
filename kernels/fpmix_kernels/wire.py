"""The FP8 collectives. Both frameworks run this, so both get the same bits.

A message is a row of uint8: the e4m3 codes, then the exponent of each block's scale. Values are rounded
only to travel, and are summed in float32, so the error does not grow with the number of ranks.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Generic

from fpmix_kernels.arrays import A, DType, Namespace
from fpmix_kernels.formats import FORMATS, QTensor, check_float
from fpmix_kernels.public_ops import PublicOps

FORMAT, BLOCK = "e4m3", 128
BYTES_PER_VALUE = 1 + 1 / BLOCK
# NaN both as a code and as an exponent, so a row of these is a message of NaNs.
NAN_BYTE = 0xFF


def check_op(op: object) -> None:
    if op not in ("sum", "mean"):
        raise ValueError(f"op={op!r} is not a reduction. Choose from: 'sum', 'mean'.")


@dataclasses.dataclass(frozen=True)
class Ranks(Generic[A]):
    """A group of ranks, as one of them sees it through its framework."""

    xp: Namespace[A]
    ops: PublicOps[A]
    count: int
    exchange: Callable[[A], A]
    """Sends row i to rank i, and returns the rows received, in order of rank."""
    gather: Callable[[A], A]
    """Sends one row to all, and returns every rank's."""

    def all_reduce(self, arrays: Sequence[A], op: str) -> list[A]:
        """Several arrays in one message. No block holds values of two."""
        check_op(op)
        for x in arrays:
            check_float("x", x.dtype)
        xp = self.xp
        dtype = arrays[0].dtype if len({x.dtype for x in arrays}) == 1 else xp.float32
        parts = [self._padded(xp.astype(x.reshape(-1), dtype), BLOCK) for x in arrays]
        flat = self._padded(parts[0] if len(parts) == 1 else xp.concatenate(parts, 0), BLOCK * self.count)
        mine = self._reduced(flat.reshape(self.count, len(flat) // self.count), op)
        flat = self._gathered(mine, dtype).reshape(-1)
        start, results = 0, []
        for x, part in zip(arrays, parts, strict=True):
            results.append(xp.astype(flat[start : start + math.prod(x.shape)].reshape(x.shape), x.dtype))
            start += len(part)
        return results

    def row_bytes(self, arrays: Sequence[A]) -> int:
        """The length of each row that `all_reduce` sends for these arrays, in both of its collectives."""
        blocks = sum(math.ceil(math.prod(x.shape) / BLOCK) for x in arrays)
        return math.ceil(blocks / self.count) * (BLOCK + 1)

    def reduce_scatter(self, x: A, op: str) -> A:
        check_op(op)
        check_float("x", x.dtype)
        if not x.ndim or x.shape[0] % self.count:
            raise ValueError(
                f"reduce_scatter splits the first axis among {self.count} ranks, but x has shape {tuple(x.shape)}. "
                f"Pad that axis to a multiple of {self.count}."
            )
        mine = self._reduced(x.reshape(self.count, math.prod(x.shape) // self.count), op)
        return self.xp.astype(mine, x.dtype).reshape(x.shape[0] // self.count, *x.shape[1:])

    def all_gather(self, x: A) -> A:
        check_float("x", x.dtype)
        if not x.ndim:
            raise ValueError("all_gather joins the ranks' arrays along their first axis. Give a scalar one: x[None].")
        return self._gathered(x.reshape(-1), x.dtype).reshape(self.count * x.shape[0], *x.shape[1:])

    def _reduced(self, rows: A, op: str) -> A:
        received = self.exchange(self._encoded(rows))
        totals: list[A] = []
        divisor = self.count if op == "mean" else 1
        for rank in range(self.count):
            part = self._decoded(received[rank : rank + 1], rows.shape[1], self.xp.float32)
            totals, _, _ = self.ops.unscale([part], divisor, add_to=totals or None)
        return totals[0][0]

    def _gathered(self, flat: A, dtype: DType) -> A:
        return self._decoded(self.gather(self._encoded(flat[None])), len(flat), dtype)

    def _encoded(self, rows: A) -> A:
        xp, q = self.xp, self.ops.quantize(rows, FORMAT, block=(1, BLOCK))
        exponents = xp.astype((q.scale.view(xp.int32) >> 23) & 0xFF, xp.uint8)
        return xp.concatenate([q.data.view(xp.uint8), exponents], 1)

    def _decoded(self, rows: A, size: int, dtype: DType) -> A:
        xp = self.xp
        scale = (xp.astype(rows[:, size:], xp.int32) << 23).view(xp.float32)
        scale = xp.where(xp.isfinite(scale), scale, xp.nan)
        codes = rows[:, :size].view(getattr(xp, FORMATS[FORMAT].dtype_name))
        return self.ops.dequantize(QTensor(codes, scale, (1, BLOCK)), dtype)

    def _padded(self, flat: A, multiple: int) -> A:
        return self.xp.pad(flat, [(0, -len(flat) % multiple)]) if len(flat) % multiple else flat
