"""The loss-scaling kernels as torch operators. Their callers have checked types and shapes."""

import array
import ctypes

import torch
from torch import Tensor

from fpmix_kernels import abi
from fpmix_kernels.backends.native import library
from fpmix_torch._backends import layout, operators
from fpmix_torch._backends.operators import TYPES

Tensors = list[Tensor]


def _run(
    out: Tensors, grads: Tensors, scale: Tensor, add_to: Tensors, add_scale: Tensor
) -> tuple[Tensor, Tensor] | None:
    """Calls the kernel on dense tensors of matching layouts. Returns `None` if they overlap."""
    # One row of `fpmix_unscale_item` per tensor, filled by column: this is the hot path's overhead.
    items = array.array("q", bytes(7 * 8 * len(grads)))
    items[3::7] = array.array("q", [g.numel() for g in grads])
    for column, tensors in enumerate((grads, add_to, out)):
        if column and tensors is grads:
            items[column::7], items[column + 4 :: 7] = items[0::7], items[4::7]
        elif tensors:
            items[column::7] = array.array("q", [t.data_ptr() for t in tensors])
            items[column + 4 :: 7] = array.array("q", [TYPES[t.dtype] for t in tensors])
    address = items.buffer_info()[0]
    if library.host().fpmix_unscale_overlaps(address, len(grads)):
        return None
    found_inf, norm = _scalars(scale)
    scalars = (x.data_ptr() for x in (scale, add_scale, found_inf, norm))
    operators.run("unscale", scale.device, address, len(grads), *scalars, workspace=abi.NORM_WORKSPACE)
    return found_inf, norm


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
