"""Measures, unscales and clips the gradients of parameters, whether they are tensors or FP8."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from fpmix_kernels.backends.portable import scaling as portable
from fpmix_kernels.formats import QTensor
from fpmix_torch._backends import layout
from fpmix_torch._backends import namespace as xp
from fpmix_torch._compat.tensors import foreach_mul_
from fpmix_torch._ops import fp8, shards
from fpmix_torch._ops import scaling as ops
from fpmix_torch._state.fp8_gradient import value_of

Gradient = Tensor | QTensor
FlagAndNorm = tuple[Tensor, Tensor]


def of(params: Iterable[Tensor]) -> list[Gradient]:
    return [value_of(grad) for p in params if (grad := p.grad) is not None]


def measure(grads: list[Gradient], scale: Tensor | float = 1.0) -> FlagAndNorm:
    """Whether any of `grads / scale` is non-finite, and the L2 norm of all. Nothing is written."""
    return _measure_with(lambda tensors: ops.measure(tensors, scale), grads, scale)


def unscale_(grads: list[Gradient], scale: Tensor) -> FlagAndNorm:
    """Divides in place, and returns what `measure` would. Of an FP8 gradient, only the scales change."""
    found_inf, norm = _measure_with(lambda tensors: ops.unscale_(tensors, scale)[1:], grads, scale)
    for grad in grads:
        if isinstance(grad, QTensor):
            grad.scale.mul_(portable.inverse_scale(xp, scale).to(grad.scale.device))
    return found_inf, norm


def _measure_with(
    measure_tensors: Callable[[list[Tensor]], FlagAndNorm], grads: list[Gradient], scale: Tensor | float
) -> FlagAndNorm:
    tensors = [grad for grad in grads if not isinstance(grad, QTensor)]
    if len(tensors) == len(grads):
        return measure_tensors(tensors)
    results = fp8.measure([grad for grad in grads if isinstance(grad, QTensor)], scale)
    if tensors:
        results.append(measure_tensors(tensors))
    return ops.merge(results)


@torch.no_grad()
def clip_(params: list[Tensor], found_inf: Tensor, norm: Tensor, max_norm: float) -> None:
    """Clips gradients whose norm is known. Non-finite ones stay as they are, for the scaler to see."""
    factor = torch.where(found_inf, 1.0, portable.clip_factor(xp, norm, torch.full_like(norm, max_norm)))
    if factor.is_cpu and factor.item() == 1:
        return
    # By identity, since two parameters may share one gradient.
    by_device: dict[torch.device, dict[int, Tensor]] = {}
    for p in params:
        if (whole := p.grad) is None:
            continue
        grad = shards.local(value_of(whole))
        if isinstance(grad, QTensor):
            grad = grad.scale  # So the codes are not rounded again.
        elif not grad.is_sparse and layout.is_expanded(grad):
            grad = grad.contiguous()
            p.grad = shards.joined(grad, whole)
        by_device.setdefault(grad.device, {})[id(grad)] = grad
    for device, grads in by_device.items():
        foreach_mul_(list(grads.values()), factor.to(device))
