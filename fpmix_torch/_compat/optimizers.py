"""The private agreements between torch's optimizers, its schedulers and its scaler."""

import functools
from typing import Any

from torch.optim import Optimizer

_SKIPS_ITSELF = "_step_supports_amp_scaling"
_WRAPPED_BY_SCHEDULER = "_wrapped_by_lr_sched"


def reads_found_inf(optimizer: Optimizer) -> bool:
    """Whether `step` skips by itself, given the attributes `found_inf` and `grad_scale`, as torch's fused ones do."""
    return getattr(optimizer, _SKIPS_ITSELF, False)


def has_step_pre_hooks(optimizer: Optimizer) -> bool:
    """Hooks can be registered in public, but not listed."""
    return bool(optimizer._optimizer_step_pre_hooks)


def run_load_pre_hooks(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """For a `load_state_dict` that cannot call torch's, which would cast all state to the weights' types."""
    for hook in optimizer._optimizer_load_state_dict_pre_hooks.values():
        state_dict = hook(optimizer, state_dict) or state_dict
    return state_dict


def run_load_post_hooks(optimizer: Optimizer) -> None:
    for hook in optimizer._optimizer_load_state_dict_post_hooks.values():
        hook(optimizer)


def has_foreign_step(optimizer: Optimizer) -> bool:
    """Whether something other than a scheduler has put a `step` of its own on this instance."""
    return "step" in vars(optimizer) and not hasattr(optimizer.step, _WRAPPED_BY_SCHEDULER)


def change_class(optimizer: Optimizer, new_class: type[Optimizer]) -> None:
    """Makes this very object an instance of another class, whose `step` does not read `found_inf`.

    A new object would not do: schedulers and the user's own code hold the old one, and torch cannot point them to
    another.
    """
    optimizer.__class__ = new_class
    # As after unpickling: this makes the new class's `step` run the hooks.
    Optimizer.__setstate__(optimizer, {})
    vars(optimizer).pop(_SKIPS_ITSELF, None)
    if "step" in vars(optimizer):
        # A scheduler's wrapper, which holds the old class's method.
        step = functools.partial(_scheduled_step, optimizer)
        setattr(step, _WRAPPED_BY_SCHEDULER, True)
        vars(optimizer)["step"] = step


def _scheduled_step(optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> object:
    """Without this flag, a scheduler warns that it was stepped before its optimizer."""
    vars(optimizer)["_opt_called"] = True
    return type(optimizer).step(optimizer, *args, **kwargs)
