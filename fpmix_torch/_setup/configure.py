"""`configure`: a model, its optimizer and its loss function, set up for a policy in one call."""

import functools
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from fpmix_core.policy.policy import Policy
from fpmix_core.policy.recipe import Recipe
from fpmix_kernels.backends.portable.scaling import widened
from fpmix_torch._backends import namespace as xp
from fpmix_torch._policy.wrap import check, wrap
from fpmix_torch._scaling.grad_scaler import GradScaler
from fpmix_torch._scaling.optimizer import ScaledOptimizer


def configure(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    criterion: Any = None,
    policy: Policy | Recipe | str = "fp16",
    **rule: Any,
) -> tuple[Any, Any, Any]:
    """Returns `(model, optimizer, criterion)` for mixed-precision training; `None` stays `None`.

    The model is wrapped in place. The optimizer scales the loss in `backward(loss)`, skips steps
    that overflow, and keeps float32 masters of half-precision weights. The criterion gets float32
    in place of half-precision inputs.

    Args:
        **rule: The fields of `ScaleRule`. With none, and no fp16 in use, the scale is held at 1.
    """
    policy = check(model, policy)
    if criterion is not None and not callable(criterion):
        raise TypeError(f"criterion must be a loss function, not {criterion!r}. Pass the policy as policy=.")
    if optimizer is None:
        if rule:
            raise ValueError(f"{', '.join(rule)} would set up loss scaling, which needs an optimizer. Pass one.")
    elif isinstance(optimizer, ScaledOptimizer):
        raise ValueError("this optimizer is already configured. To change the model's policy, use wrap.")
    elif not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be a torch optimizer, not {optimizer!r}. Pass the policy as policy=.")
    elif isinstance(optimizer, torch.optim.LBFGS):
        raise TypeError("LBFGS evaluates gradients inside its step, where none can be skipped. Use wrap alone.")
    else:
        floats = {p for p in model.parameters() if p.is_floating_point()}
        precisions = (policy.compute, policy.param, policy.output, policy.activations, *(c for _, c in policy.rules))
        if not (rule or "fp16" in precisions or any(p.dtype == torch.float16 for p in floats)):
            rule = {"init_scale": 1.0, "dynamic": False}
        # The masters are taken before `wrap` rounds the weights.
        optimizer = ScaledOptimizer(optimizer, GradScaler(**rule), floats if policy.param in ("fp16", "bf16") else ())
    return wrap(model, policy), optimizer, None if criterion is None else _in_float32(criterion)


def _in_float32(criterion: Any) -> Any:
    """A module stays itself, with its attributes and its state's keys."""
    if isinstance(criterion, nn.Module):
        criterion.register_forward_pre_hook(_widen_inputs, with_kwargs=True)
        return criterion
    return functools.partial(_call_widened, criterion)


def _widen_inputs(_: Any, args: Any, kwargs: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda x: widened(xp, x), (args, kwargs))


def _call_widened(criterion: Any, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _widen_inputs(criterion, args, kwargs)
    return criterion(*args, **kwargs)
