"""Scales gradients down to a norm."""

import torch
from torch import Tensor

from fpmix_kernels.portable import scaling as portable
from fpmix_torch._ops import layout
from fpmix_torch._ops import namespace as xp


@torch.no_grad()
def clip_(params: list[Tensor], found_inf: Tensor, norm: Tensor, max_norm: float) -> None:
    """Clips gradients whose norm is known. Non-finite ones stay as they are, for the scaler to see."""
    factor = torch.where(found_inf, 1.0, portable.clip_factor(xp, norm, torch.full_like(norm, max_norm)))
    if factor.is_cpu and factor.item() == 1:
        return
    by_device: dict[torch.device, dict[int, Tensor]] = {}
    for p in params:
        if p.grad is not None:
            if not p.grad.is_sparse and layout.is_expanded(p.grad):
                p.grad = p.grad.contiguous()
            by_device.setdefault(p.grad.device, {})[id(p.grad)] = p.grad
    for device, grads in by_device.items():
        torch._foreach_mul_(list(grads.values()), factor.to(device))
