"""Carries a policy into the recomputation of a checkpointed function.

torch restores autocast there, but no function mode. A module re-enters its policy by itself. A plain
function with a weight in it cannot, and torch has no hook for that, so this finds the checkpoints
under way on the call stack.
"""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import nn
from torch.utils import checkpoint

_MODULE_CALL = nn.Module._call_impl.__code__


def carry(enter: Callable[[], Any]) -> None:
    """Makes each checkpoint begun inside the running module recompute inside `enter()`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not _MODULE_CALL:
        if frame.f_globals is vars(checkpoint):
            _amend(frame, enter)
        frame = frame.f_back


def _amend(frame: FrameType, enter: Callable[[], Any]) -> None:
    name, variables = frame.f_code.co_qualname, frame.f_locals
    try:
        if name == "CheckpointFunction.forward":
            owner, attribute = variables["ctx"], "run_function"
        elif name == "checkpoint" and not variables["use_reentrant"]:
            owner, attribute = variables["gen"].gi_frame.f_locals.get("new_frame"), "recompute_fn"
            if owner is None:
                return  # With gradients off there is nothing to recompute.
        else:
            return
        function = getattr(owner, attribute)
    except (KeyError, AttributeError) as error:
        raise RuntimeError(
            "with this version of torch, a policy cannot follow a weight into a checkpointed function. "
            "Checkpoint a module that holds the weight instead."
        ) from error
    if getattr(function, "func", None) is not _inside:
        setattr(owner, attribute, functools.partial(_inside, enter, function))


def _inside(enter: Callable[[], Any], function: Callable[..., Any], *args: Any) -> Any:
    with enter():
        return function(*args)
