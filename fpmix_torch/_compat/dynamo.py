"""What a policy needs of `torch.compile`'s tracer, beyond `torch.compiler`."""

import contextlib
from collections.abc import Callable, Iterator
from types import FunctionType

from torch._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer
from torch._functorch import config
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


def with_own_code(function: Callable[..., object], name: str, qualified_name: str) -> Callable[..., object]:
    """A copy of a plain function that has its own room for compilations, which the tracer keeps in the code object."""
    return FunctionType(function.__code__.replace(co_qualname=qualified_name), function.__globals__, name)


@contextlib.contextmanager
def backward_without_autocast() -> Iterator[None]:
    """For whatever gets compiled in here.

    By default, code that is compiled under autocast has its backward narrowed too, even where forward turned autocast
    off. A float32 product would then get 16-bit gradients, which it does not in eager code.
    """
    before, config.backward_pass_autocast = config.backward_pass_autocast, "off"
    try:
        yield
    finally:
        config.backward_pass_autocast = before
