"""Calls the native Adam kernel, on all of a device's parameters at once."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fpmix_kernels.formats import QTensor
from fpmix_kernels.gradient_check import GradientCheck
from fpmix_kernels.moments import Item
from fpmix_kernels.state_blocks import as_rows
from fpmix_torch._backends import operators, tensor_lists

# The addresses that start an `fpmix_adam_item`, and the places of three among them.
_ARRAYS = 9
_WEIGHT, _V, _GRAD = 0, 2, 5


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
    arrays: list[Tensor | None] = []
    numbers: list[int] = []
    for weight, grad, moments, settings, steps_taken, flags, number, first in items:
        grad, grad_scale = (grad.data, grad.scale) if isinstance(grad, QTensor) else (grad, None)
        arrays += (weight, *moments, grad, grad_scale, settings, steps_taken, first)
        numbers += (*as_rows(weight.shape, None if moments.v_scale is None else moments.v_scale.shape), flags, number)

    is_present = np.array([x is not None for x in arrays], bool).reshape(-1, _ARRAYS + 1)
    columns = tensor_lists.of_dense([x for x in arrays if x is not None], seed.device)
    addresses, types = np.zeros((2, *is_present.shape), np.int64)
    addresses[is_present], types[is_present] = columns.addresses, columns.types
    sizes, flags_and_numbers = np.hsplit(np.array(numbers, np.int64).reshape(-1, 4), 2)
    fields = addresses[:, :_ARRAYS], sizes, types[:, [_WEIGHT, _GRAD, _V]], flags_and_numbers, addresses[:, _ARRAYS:]
    table = np.ascontiguousarray(np.hstack(fields))
    scalars = (x.data_ptr() for x in (check.scale, check.factor, check.found_inf, seed))
    operators.run("adam", seed.device, table.ctypes.data, len(items), *scalars)
