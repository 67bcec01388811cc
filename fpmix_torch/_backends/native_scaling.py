"""The loss-scaling kernels as torch operators. Their callers have checked types and shapes."""

import ctypes

import numpy as np
import torch
from torch import Tensor

from fpmix_kernels import abi
from fpmix_kernels.backends.native import library
from fpmix_torch._backends import layout, operators, tensor_lists
from fpmix_torch._backends.tensor_lists import Columns

Tensors = list[Tensor]

# By a type's number in the ABI.
_WRITABLE = np.isin(np.arange(abi.I32 + 1), (abi.F32, abi.BF16, abi.F64))
_READABLE = _WRITABLE | (np.arange(abi.I32 + 1) == abi.F16)


def _run(
    out: Tensors, grads: Tensors, scale: Tensor, add_to: Tensors, add_scale: Tensor
) -> tuple[Tensor, Tensor] | None:
    """Calls the kernel on dense tensors of matching layouts. Returns `None` if they overlap."""
    read = tensor_lists.of_dense(grads, scale.device)
    addends = tensor_lists.of_dense(add_to, scale.device) if add_to else None
    written = read if out is grads else tensor_lists.of_dense(out, scale.device) if out else None
    return _run_on(read, addends, written, scale, add_scale)


def _run_on(
    grads: Columns, add_to: Columns | None, out: Columns | None, scale: Tensor, add_scale: Tensor
) -> tuple[Tensor, Tensor] | None:
    # One row of `fpmix_unscale_item` for each tensor.
    items = np.zeros((len(grads.sizes), 7), np.int64)
    items[:, 3] = grads.sizes
    for position, columns in enumerate((grads, add_to, out)):
        if columns is not None:
            items[:, position], items[:, position + 4] = columns.addresses, columns.types
    address = items.ctypes.data
    if out is not None and library.host().fpmix_unscale_overlaps(address, len(items)):
        return None
    found_inf, norm = _scalars(scale)
    scalars = (x.data_ptr() for x in (scale, add_scale, found_inf, norm))
    operators.run("unscale", scale.device, address, len(items), *scalars, workspace=abi.NORM_WORKSPACE)
    return found_inf, norm


def unscale_if_plain(grads: Tensors, scale: Tensor, in_place: bool) -> tuple[Tensor, Tensor] | None:
    """With no operator between. A negated view is no obstacle: its sign changes neither the division nor the norm."""
    columns = tensor_lists.read(grads, scale.device)
    if columns is None or not (_WRITABLE if in_place else _READABLE)[columns.types].all():
        return None
    result = _run_on(columns, None, columns if in_place else None, scale, scale)
    if in_place and result is not None:
        torch.autograd.graph.increment_version(grads)
    return result


def _scalars(scale: Tensor) -> tuple[Tensor, Tensor]:
    return scale.new_empty((), dtype=torch.bool), scale.new_empty(())


def _unscale_(out: Tensors, grads: Tensors, scale: Tensor, add_to: Tensors, add_scale: Tensor) -> tuple[Tensor, Tensor]:
    """With no `grads`, `out` is unscaled in place. With no `out`, nothing is written."""
    grads = grads or out
    everything = grads + add_to + ([] if out is grads else out)
    if all(map(Tensor.is_contiguous, everything)) and (result := _run(out, grads, scale, add_to, add_scale)):
        torch.autograd.graph.increment_version(out)
        return result

    grads = [g if layout.is_dense(g) else g.clone() for g in grads]
    add_to = [layout.arranged_like(a, g) for a, g in zip(add_to, grads, strict=False)]
    for shares_memory in (False, True):
        buffers = [
            o if layout.same_order(o, g) and not shares_memory else torch.empty_like(g, dtype=o.dtype)
            for o, g in zip(out, grads, strict=False)
        ]
        if result := _run(buffers, grads, scale, add_to, add_scale):
            for target, buffer in zip(out, buffers, strict=True):
                if buffer is not target:
                    layout.write(target, buffer)
            torch.autograd.graph.increment_version(out)
            return result
    raise MemoryError("fpmix ran out of memory while checking the gradients' layout.")


def results_like(grads: Tensors) -> Tensors:
    return [torch.empty_like(g, dtype=torch.promote_types(g.dtype, torch.float32)) for g in grads]


def unscaled_like(grads: Tensors, scale: Tensor, *_: object) -> tuple[Tensors, Tensor, Tensor]:
    return results_like(grads), *_scalars(scale)


def _unscale(grads: Tensors, scale: Tensor, add_to: Tensors, add_scale: Tensor) -> tuple[Tensors, Tensor, Tensor]:
    out = results_like(grads)
    return out, *_unscale_(out, grads, scale, add_to, add_scale)


def _update_scale(scale: Tensor, counters: Tensor, found_inf: Tensor, *rule: float) -> tuple[Tensor, Tensor]:
    scale, counters = scale.clone(), counters.clone(memory_format=torch.contiguous_format)
    settings = ctypes.byref(abi.ScaleRule(*rule))
    operators.run("update_scale", scale.device, scale.data_ptr(), counters.data_ptr(), found_inf.data_ptr(), settings)
    return scale, counters


_INPUTS = "Tensor[] grads, Tensor scale, Tensor[] add_to, Tensor add_scale"

unscale_ = operators.define(
    f"unscale_(Tensor(a!)[] out, {_INPUTS}) -> (Tensor, Tensor)",
    _unscale_,
    lambda out, grads, scale, *_: _scalars(scale),
)
UNSCALE = f"unscale({_INPUTS}) -> (Tensor[], Tensor, Tensor)"
unscale = operators.define(UNSCALE, _unscale, unscaled_like)
update_scale = operators.define(
    "update_scale(Tensor scale, Tensor counters, Tensor found_inf, float growth_factor, float backoff_factor, "
    "float min_scale, float max_scale, int growth_interval, int hysteresis, int dynamic) -> (Tensor, Tensor)",
    _update_scale,
    lambda scale, counters, *_: (torch.empty_like(scale), counters.new_empty(counters.shape)),
)
