"""What a policy needs of `torch.compile`'s tracer, beyond `torch.compiler`."""

from collections.abc import Callable

from torch._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer
from torch._ops import HigherOrderOperator

# The body of a checkpoint or a `cond` may change nothing outside it, and the tracer counts entering a mode as such a
# change, even if the body leaves it again. `with_side_effects(function, *args)` lifts that check.
with_side_effects = _disable_side_effect_safety_checks_for_current_subtracer

_WITH_BODIES = ("tag_activation_checkpoint", "cond", "while_loop")


def has_bodies(func: object) -> bool:
    """Whether it is the operator that stands for a checkpoint or for control flow. Its functions are arguments."""
    return isinstance(func, HigherOrderOperator) and func.__name__ in _WITH_BODIES


def trace_only_inline(function: Callable[..., object], its_callees_too: bool) -> None:
    """After a graph break, no compilation starts at this function. `torch.compiler.disable` would stop inlining too.

    A function has room for eight compilations, which one that serves every module or operation would soon use up.
    """
    callees = FrameAction.SKIP if its_callees_too else FrameAction.DEFAULT
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, callees))
