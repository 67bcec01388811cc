"""A whole optimizer step in torch, for the suites that race one."""

from collections.abc import Callable
from typing import Any

import torch

from benchmarks import workloads


def weights(shapes: workloads.Shapes, dtype: torch.dtype = torch.float32, device: str = "cpu") -> list[Any]:
    generator = torch.Generator(device).manual_seed(0)
    params = []
    for shape in shapes:
        weight, grad = (torch.randn(shape, dtype=dtype, device=device, generator=generator) for _ in range(2))
        params.append(torch.nn.Parameter(weight))
        params[-1].grad = grad
    return params


def safe_step(optimizer: Any, scaler: Any, clips: bool) -> tuple[Callable[[], None], Callable[[], None]]:
    """The step, and what gives it fresh scaled gradients: the peers overwrite theirs."""
    params = optimizer.param_groups[0]["params"]
    fresh = [scaler.scale(weight.grad) for weight in params]

    def step() -> None:
        if clips:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(params, 1.0)
        scaler.step(optimizer)
        scaler.update()

    return step, lambda: torch._foreach_copy_([weight.grad for weight in params], fresh)
