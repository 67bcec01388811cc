"""Calls the native Adam kernel, on all of a device's parameters at once."""

import array
from collections.abc import Sequence

import torch
from torch import Tensor

from fpmix_kernels import abi
from fpmix_kernels.backends.native import arguments
from fpmix_kernels.formats import FORMATS, QTensor
from fpmix_kernels.gradient_check import GradientCheck
from fpmix_kernels.moments import GRADIENT_FORMAT, Item
from fpmix_kernels.state_blocks import as_rows
from fpmix_torch._backends import operators

_TYPES = {
    **operators.TYPES,
    getattr(torch, FORMATS[GRADIENT_FORMAT].dtype_name): arguments.FORMATS[GRADIENT_FORMAT],
    torch.uint8: abi.U8,
    torch.int16: abi.I16,
}


def step_(items: Sequence[Item[Tensor]], check: GradientCheck[Tensor], seed: Tensor) -> None:
    strided = [item for item in items if not _is_contiguous(item)]
    _run([item for item in items if _is_contiguous(item)] if strided else items, check, seed)
    # One at a time, so that the copies take little room.
    for item in strided:
        weight = item.weight.contiguous()
        grad = item.grad if isinstance(item.grad, QTensor) else item.grad.contiguous()
        _run([item._replace(weight=weight, grad=grad)], check, seed)
        item.weight.copy_(weight)
    torch.autograd.graph.increment_version([item.weight for item in items])


def _is_contiguous(item: Item[Tensor]) -> bool:
    return item.weight.is_contiguous() and (isinstance(item.grad, QTensor) or item.grad.is_contiguous())


def _run(items: Sequence[Item[Tensor]], check: GradientCheck[Tensor], seed: Tensor) -> None:
    table = array.array("q")  # rows of `fpmix_adam_item`
    for weight, grad, moments, settings, steps_taken, flags, number, first in items:
        grad, grad_scale = (grad.data, grad.scale) if isinstance(grad, QTensor) else (grad, None)
        arrays = weight, *moments, grad, grad_scale, settings, steps_taken
        table.extend([0 if x is None else x.data_ptr() for x in arrays])
        rows = as_rows(weight.shape, None if moments.v_scale is None else moments.v_scale.shape)
        table.extend((*rows, _TYPES[weight.dtype], _TYPES[grad.dtype], _TYPES[moments.v.dtype], flags, number))
        table.append(0 if first is None else first.data_ptr())
    scalars = (x.data_ptr() for x in (check.scale, check.factor, check.found_inf, seed))
    operators.run("adam", seed.device, table.buffer_info()[0], len(items), *scalars)
