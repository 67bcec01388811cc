"""The FP8 collectives. Both frameworks run this, so both get the same bits.

A message is a row of uint8: the e4m3 codes, then the exponent of each block's scale. Values are rounded
only to travel, and are summed in float32, so the error does not grow with the number of ranks.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from fpmix_kernels.backends.portable.scaling import Array
from fpmix_kernels.formats import QTensor, check_float

BLOCK = 128
BYTES_PER_VALUE = 1 + 1 / BLOCK


def check_op(op: Any) -> None:
    if op not in ("sum", "mean"):
        raise ValueError(f"op={op!r} is not a reduction. Choose from: 'sum', 'mean'.")


@dataclasses.dataclass(frozen=True)
class Ranks:
    """A group of ranks, as one of them sees it through its framework."""

    xp: Any
    ops: Any
    count: int
    exchange: Callable[[Array], Array]
    """Sends row i to rank i, and returns the rows received, in order of rank."""
    gather: Callable[[Array], Array]
    """Sends one row to all, and returns every rank's."""

    def all_reduce(self, arrays: Sequence[Array], op: str) -> list[Array]:
        """Several arrays in one message. No block holds values of two."""
        check_op(op)
        for x in arrays:
            check_float("x", x.dtype)
        xp, dtype = self.xp, arrays[0].dtype if len({x.dtype for x in arrays}) == 1 else self.xp.float32
        parts = [self._padded(xp.astype(x.reshape(-1), dtype), BLOCK) for x in arrays]
        flat = self._padded(parts[0] if len(parts) == 1 else xp.concatenate(parts), BLOCK * self.count)
        mine = self._reduced(flat.reshape(self.count, len(flat) // self.count), op)
        flat, start, results = self._gathered(mine, dtype).reshape(-1), 0, []
        for x, part in zip(arrays, parts, strict=True):
            results.append(xp.astype(flat[start : start + math.prod(x.shape)].reshape(x.shape), x.dtype))
            start += len(part)
        return results

    def reduce_scatter(self, x: Array, op: str) -> Array:
        check_op(op)
        check_float("x", x.dtype)
        if not x.ndim or x.shape[0] % self.count:
            raise ValueError(
                f"reduce_scatter splits the first axis among {self.count} ranks, but x has shape {tuple(x.shape)}. "
                f"Pad that axis to a multiple of {self.count}."
            )
        mine = self._reduced(x.reshape(self.count, math.prod(x.shape) // self.count), op)
        return self.xp.astype(mine, x.dtype).reshape(x.shape[0] // self.count, *x.shape[1:])

    def all_gather(self, x: Array) -> Array:
        check_float("x", x.dtype)
        if not x.ndim:
            raise ValueError("all_gather joins the ranks' arrays along their first axis. Give a scalar one: x[None].")
        return self._gathered(x.reshape(-1), x.dtype).reshape(self.count * x.shape[0], *x.shape[1:])

    def _reduced(self, rows: Array, op: str) -> Array:
        received, total = self.exchange(self._encoded(rows)), None
        divisor = self.count if op == "mean" else 1
        for rank in range(self.count):
            part = self._decoded(received[rank : rank + 1], rows.shape[1], self.xp.float32)
            total = self.ops.unscale([part], divisor, add_to=total)[0]
        return total[0][0]  # type: ignore[index]

    def _gathered(self, flat: Array, dtype: Any) -> Array:
        return self._decoded(self.gather(self._encoded(flat[None])), len(flat), dtype)

    def _encoded(self, rows: Array) -> Array:
        xp, q = self.xp, self.ops.quantize(rows, "e4m3", block=(1, BLOCK))
        exponents = xp.astype((q.scale.view(xp.int32) >> 23) & 0xFF, xp.uint8)
        return xp.concatenate([q.data.view(xp.uint8), exponents], 1)

    def _decoded(self, rows: Array, size: int, dtype: Any) -> Array:
        xp = self.xp
        scale = (xp.astype(rows[:, size:], xp.int32) << 23).view(xp.float32)
        scale = xp.where(xp.isfinite(scale), scale, xp.nan)
        return self.ops.dequantize(QTensor(rows[:, :size].view(xp.float8_e4m3fn), scale, (1, BLOCK)), dtype)

    def _padded(self, flat: Array, multiple: int) -> Array:
        return self.xp.pad(flat, [(0, -len(flat) % multiple)]) if len(flat) % multiple else flat
