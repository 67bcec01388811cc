"""Reaches the recomputation of the activation checkpoints that are under way.

torch restores autocast there, but no function mode. `checkpoint`'s `context_fn` could, but only the model's own code
can pass it, and only without reentrance. torch keeps no other record of a running checkpoint than the call stack, so
this reads the local variables of its frames.
"""

import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import CodeType, FrameType

from torch.utils import checkpoint

Enter = Callable[[], AbstractContextManager[object]]


def recompute_inside(enter: Enter, boundary: CodeType) -> None:
    """Makes each checkpoint that has begun since the innermost call of `boundary` recompute inside `enter()`."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not boundary:
        if frame.f_globals is vars(checkpoint):
            _amend(frame, enter)
        frame = frame.f_back


def _amend(frame: FrameType, enter: Enter) -> None:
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
            "with this version of torch, a policy cannot follow a product into a checkpointed function. "
            "Checkpoint a module that holds the product instead."
        ) from error
    if getattr(function, "func", None) is not _inside:
        setattr(owner, attribute, functools.partial(_inside, enter, function))


def _inside(enter: Enter, function: Callable[..., object], *args: object) -> object:
    with enter():
        return function(*args)
