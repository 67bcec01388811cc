"""`initialize`: a model and its optimizer, set up for one level."""

import functools
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fpmix_core.optim import levels
from fpmix_core.policy.policy import Policy
from fpmix_core.policy.recipe import Recipe
from fpmix_kernels import moments
from fpmix_torch._ops import shards
from fpmix_torch._optim import adam, fp8_training
from fpmix_torch._optim import state as states
from fpmix_torch._policy.mode import DTYPES
from fpmix_torch._policy.wrap import cast_parameter, check, check_casts, check_not_lazy, foreign_parameters, wrap
from fpmix_torch._state import fp8_gradient

_CONVERSIONS = {
    torch.optim.Adam: adam.Adam,
    torch.optim.AdamW: adam.AdamW,
    adam.Adam: adam.Adam,
    adam.AdamW: adam.AdamW,
}


def initialize(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    opt_level: str = "O1",
    *,
    policy: Policy | Recipe | str = "fp8",
    grads: str = "bf16",
    master_weights: bool = False,
) -> tuple[Any, adam.Adam]:
    """Wraps the model, casts its weights, and turns an Adam or AdamW into fpmix's, all in place.

    Returns the two. With no optimizer, it makes an `AdamW`.

    Args:
        grads: "bf16" leaves each gradient in its weight's type. "fp8" stores those of large weights as e4m3.
        master_weights: Keeps the weights in float32.
    """
    level, policy = levels.as_level(opt_level), check(model, levels.as_policy(policy))
    if grads not in ("bf16", "fp8"):
        raise ValueError(f"grads={grads!r} is not a choice. Choose from: 'bf16', 'fp8'.")
    if grads == "fp8" and opt_level == "O0":
        raise ValueError("opt_level='O0' keeps everything in float32. For grads='fp8', choose 'O1', 'O2' or 'O3'.")
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise ValueError("DDP has fixed this model's types. Call initialize first, then DistributedDataParallel.")
    check_not_lazy(model)
    if optimizer is None:
        optimizer = adam.AdamW(model.parameters())
    groups = _checked_groups(optimizer, opt_level)

    trained = {weight for group in groups for weight in group["params"]}
    foreign, large, dtypes, as_fp8 = foreign_parameters(model), narrowable(model), {}, {}
    for name, weight in model.named_parameters():
        # Another optimizer would round a 16-bit weight to nearest, and lose small updates.
        if weight.is_floating_point() and weight not in foreign and (weight in trained or not weight.requires_grad):
            # FSDP2 takes one type in each group.
            narrow = (name in large or shards.is_distributed(weight)) and not master_weights
            dtypes[weight] = DTYPES[level.weight if narrow else "fp32"]
            as_fp8[name] = grads == "fp8" and moments.is_large(weight.shape)
    check_casts(model, dtypes)
    if grads == "fp8" and any(map(shards.is_distributed, dtypes)):
        raise ValueError(fp8_training.NOT_SHARDED)

    wrap(model, policy)
    for weight, dtype in dtypes.items():
        cast_parameter(weight, dtype)
        fp8_gradient.store_as_usual(weight)
    fp8_training.set_up(model, as_fp8)
    return model, _convert(optimizer, groups, level)


def narrowable(model: nn.Module) -> set[str]:
    """The names of the weights that a level above O0 keeps in 16 bits."""
    foreign = foreign_parameters(model)
    return {
        name
        for name, weight in model.named_parameters()
        if weight.is_floating_point() and moments.is_large(weight.shape) and weight not in foreign
        # What a parametrisation computes from its original was not written for 16 bits.
        if not ("parametrizations" in name.split(".") or name.endswith(("weight_v", "weight_orig")))
    }


def _checked_groups(optimizer: Any, opt_level: str) -> list[dict[str, Any]]:
    """The optimizer's groups as they are to become."""
    if type(optimizer) not in _CONVERSIONS:
        raise TypeError(
            f"optimizer is a {type(optimizer).__name__}. Choose from: torch.optim.Adam, torch.optim.AdamW, "
            "fpmix_torch.Adam, fpmix_torch.AdamW, or None for a new AdamW. Pass opt_level third, or by keyword."
        )
    if "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched"):
        raise ValueError("something has replaced this optimizer's step. Call initialize before it does.")
    changes = {"opt_level": opt_level, "fused": None, "foreach": None}
    groups = [adam.own_settings(opt_level, None, 0) | group | changes for group in optimizer.param_groups]
    for group in groups:
        adam.check_group(group, groups[0])
    for number, weight in enumerate(weight for group in groups for weight in group["params"]):
        adam.check_weight(weight, levels.as_level(opt_level))
        if optimizer.state.get(weight):
            states.check_convertible(optimizer.state[weight], weight, number)
    return groups


def _convert(optimizer: Any, groups: list[dict[str, Any]], level: levels.Level) -> adam.Adam:
    """In place, since schedulers hold the optimizer itself."""
    optimizer.__class__ = _CONVERSIONS[type(optimizer)]
    optimizer._patch_step_function()
    vars(optimizer).pop("_step_supports_amp_scaling", None)
    if "step" in vars(optimizer):
        # A scheduler's wrapper, which holds the old class's method.
        optimizer.step = functools.partial(_scheduled_step, optimizer)
        optimizer.step._wrapped_by_lr_sched = True
    optimizer.defaults |= {name: groups[0][name] for name in (*adam.own_settings("", None, 0), "fused", "foreach")}
    for group, new in zip(optimizer.param_groups, groups, strict=True):
        group.update(new)
    for weight, state in optimizer.state.items():
        if state:
            optimizer.state[weight] = states.converted(state, weight, level)
    return optimizer


def _scheduled_step(optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    optimizer._opt_called = True
    return type(optimizer).step(optimizer, *args, **kwargs)
