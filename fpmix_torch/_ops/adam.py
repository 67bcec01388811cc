"""The Adam kernel for torch. It works in place. Its callers have checked types and shapes."""

import array
from collections.abc import Sequence

import torch
from torch import Tensor

from fpmix_kernels import abi
from fpmix_kernels.backends.portable import adam as portable
from fpmix_kernels.backends.selection import Work
from fpmix_kernels.formats import QTensor
from fpmix_kernels.moments import GradientCheck, Item, as_rows
from fpmix_torch._backends import namespace as xp
from fpmix_torch._backends import native

_TYPES = {**native.TYPES, torch.float8_e4m3fn: abi.E4M3, torch.uint8: abi.U8, torch.int16: abi.I16}


def step_(items: Sequence[Item], verdict: GradientCheck, seed: int, backend: str | None = None) -> None:
    """Steps items that lie on one device, and counts the step, unless the verdict is an overflow."""
    device = items[0].weight.device
    verdict = GradientCheck(*(x.to(device) for x in verdict))
    seed_array = torch.full((), seed, dtype=torch.int32, device=device)
    if native.chosen(backend, device, Work("adam")) == "native":
        strided = [item for item in items if not _is_contiguous(item)]
        _native([item for item in items if _is_contiguous(item)] if strided else items, verdict, seed_array)
        # One at a time, so that the copies take little room.
        for item in strided:
            grad = item.grad if isinstance(item.grad, QTensor) else item.grad.contiguous()
            _native([item._replace(weight=(weight := item.weight.contiguous()), grad=grad)], verdict, seed_array)
            item.weight.copy_(weight)
        torch.autograd.graph.increment_version([item.weight for item in items])
    else:
        for item in items:
            weight, moments = portable.step(xp, item, verdict, seed_array)
            for old, new in zip((item.weight, *item.moments), (weight, *moments), strict=True):
                if old is not None:
                    old.copy_(new)
    taken = (~verdict.found_inf).to(torch.int32)
    torch._foreach_add_([item.steps_taken for item in items], [taken] * len(items))


def _is_contiguous(item: Item) -> bool:
    return item.weight.is_contiguous() and (isinstance(item.grad, QTensor) or item.grad.is_contiguous())


def _native(items: Sequence[Item], verdict: GradientCheck, seed: Tensor) -> None:
    table = array.array("q")  # rows of `fpmix_adam_item`
    for weight, grad, moments, settings, steps_taken, flags, number, first in items:
        grad, grad_scale = (grad.data, grad.scale) if isinstance(grad, QTensor) else (grad, None)
        table.extend(
            [0 if x is None else x.data_ptr() for x in (weight, *moments, grad, grad_scale, settings, steps_taken)]
        )
        rows = as_rows(weight.shape, None if moments.v_scale is None else moments.v_scale.shape)
        table.extend((*rows, _TYPES[weight.dtype], _TYPES[grad.dtype], _TYPES[moments.v.dtype], flags, number))
        table.append(0 if first is None else first.data_ptr())
    scalars = (x.data_ptr() for x in (*verdict[:3], seed))
    native.run("adam", seed.device, table.buffer_info()[0], len(items), *scalars)
