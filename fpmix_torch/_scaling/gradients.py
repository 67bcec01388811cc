"""Measures, unscales and clips the gradients of parameters, whether they are tensors or FP8."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fpmix_kernels import scale_rule
from fpmix_kernels.backends.portable import scaling as portable
from fpmix_kernels.formats import QTensor
from fpmix_torch._backends import layout
from fpmix_torch._backends import namespace as xp
from fpmix_torch._ops import fp8, shards
from fpmix_torch._ops import scaling as ops
from fpmix_torch._state.fp8_gradient import value_of


def of(params: Iterable[Tensor]) -> list[Any]:
    return [value_of(grad) for p in params if (grad := p.grad) is not None]


def measure(grads: list[Any], scale: Any = 1.0) -> tuple[Tensor, Tensor]:
    """Whether any of `grads / scale` is non-finite, and the L2 norm of all. Nothing is written."""
    return _together(grads, scale, lambda tensors: ops.measure(tensors, scale))


def unscale_(grads: list[Any], scale: Tensor) -> tuple[Tensor, Tensor]:
    verdict = _together(grads, scale, lambda tensors: ops.unscale_(tensors, scale)[1:])
    for grad in grads:
        if isinstance(grad, QTensor):
            grad.scale.mul_(portable.inverse_scale(xp, scale).to(grad.scale.device))
    return verdict


def _together(grads: list[Any], scale: Any, on_tensors: Any) -> tuple[Tensor, Tensor]:
    packed = [g for g in grads if isinstance(g, QTensor)]
    if not packed:
        return on_tensors(grads)
    tensors = [g for g in grads if not isinstance(g, QTensor)]
    return ops.merge(fp8.measure(packed, scale) + ([on_tensors(tensors)] if tensors else []))


@torch.no_grad()
def clip_(params: list[Tensor], found_inf: Tensor, norm: Tensor, max_norm: float) -> None:
    """Clips gradients whose norm is known. Non-finite ones stay as they are, for the scaler to see."""
    factor = torch.where(found_inf, 1.0, portable.clip_factor(xp, norm, torch.full_like(norm, max_norm)))
    if factor.is_cpu and factor.item() == 1:
        return
    by_device: dict[torch.device, dict[int, Tensor]] = {}
    for p in params:
        grad = shards.local(value_of(p.grad))
        if isinstance(grad, QTensor):
            grad = grad.scale  # So the codes are not rounded again.
        elif grad is not None and not grad.is_sparse and layout.is_expanded(grad):
            p.grad = shards.joined(grad := grad.contiguous(), p.grad)
        if grad is not None:
            by_device.setdefault(grad.device, {})[id(grad)] = grad
    for device, grads in by_device.items():
        torch._foreach_mul_(list(grads.values()), factor.to(device))


@torch.compiler.disable
@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, which keeps FP8 gradients as FP8. Returns the norm before clipping.

    Non-finite gradients are left as they are, so that the step is skipped.
    """
    max_norm = scale_rule.as_max_norm(max_norm)
    order = math.inf if norm_type == "inf" else scale_rule.as_number("norm_type", norm_type)
    if not order > 0:
        raise ValueError(f"norm_type must be above 0, such as 2.0 or inf, not {norm_type}.")
    if isinstance(parameters, torch.nn.Module | torch.optim.Optimizer):
        raise TypeError("parameters must be a tensor or an iterable of them. Pass model.parameters().")
    params = list(dict.fromkeys([parameters] if isinstance(parameters, Tensor) else parameters))
    grads = of(params)
    found_inf, norm = measure(grads)
    if order != 2 and grads:
        norm = _p_norm(grads, order, norm)
    if error_if_nonfinite and (found_inf or not norm.isfinite()):
        raise RuntimeError("the gradients' norm is non-finite. To leave them unclipped, drop error_if_nonfinite.")
    clip_(params, found_inf, norm, max_norm)
    return norm


def _p_norm(grads: list[Any], order: float, like: Tensor) -> Tensor:
    parts: dict[shards.Spread | None, list[Tensor]] = {}
    for grad in grads:
        x = fp8.dequantize(grad) if isinstance(grad, QTensor) else shards.local(grad)
        x = x.coalesce().values() if x.is_sparse else x
        norm = portable.p_norm(xp, x, order).to(like) if x.numel() else torch.zeros_like(like)
        parts.setdefault(shards.spread(grad), []).append(norm)
    rows = [
        torch.stack(norms) if spread is None else spread.gathered(torch.stack(norms)) for spread, norms in parts.items()
    ]
    return portable.p_norm(xp, torch.cat([row.flatten() for row in rows]), order)
