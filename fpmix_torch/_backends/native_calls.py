"""One cast or one product as a recorded program, which is how their operators spend the least time in Python."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fpmix_kernels import linear
from fpmix_kernels.backends.native import library
from fpmix_kernels.formats import Block
from fpmix_kernels.formats.qtensor import blas_scale_of
from fpmix_torch._backends.native_program import Program
from fpmix_torch._backends.programs import Outline


class Cast(NamedTuple):
    """Gives the codes, the scales and, if it `lays_out`, cuBLASLt's scales: straight, transposed, or both."""

    format: str
    block: Block
    straight: bool
    transposed: bool
    lays_out: bool

    def record(self, kernels: linear.Kernels, x: Any) -> list[Any]:
        arrays = []
        for q in kernels.quantize(x, self.format, self.block, self.straight, self.transposed):
            if q is not None:
                arrays += [q.data, q.scale, blas_scale_of(q)] if self.lays_out else [q.data, q.scale]
        return arrays


class Product(NamedTuple):
    """Takes the arrays of `linear.as_arrays`."""

    a_block: Block
    b_block: Block
    dtype: torch.dtype
    fast_accumulation: bool

    def record(self, kernels: linear.Kernels, *arrays: Any) -> list[Any]:
        a, b = linear.pair_from(arrays, self.a_block, self.b_block)
        return [kernels.matmul_nt(a, b, self.dtype, self.fast_accumulation)]


def run(call: Cast | Product, ends: Tensor | None, first: Tensor, *others: Tensor | None) -> Sequence[Tensor]:
    outlines = (first.shape, first.dtype), *[None if x is None else (x.shape, x.dtype) for x in others]
    program = _recorded(call, outlines, first.device, None if ends is None else len(ends), library.load)
    return program(ends, first, *others)


@functools.lru_cache(maxsize=2048)
def _recorded(
    call: Cast | Product, outlines: tuple[Outline | None, ...], device: torch.device, groups: int | None, source: object
) -> Program:
    """A program suits only the kernels that it was recorded for, which come from `source`."""
    return Program(call.record, outlines, device, groups)
