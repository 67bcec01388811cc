"""What a policy needs of `torch.compile`'s tracer, beyond `torch.compiler`."""

import functools
import weakref
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer
from torch._dynamo.variables.torch import get_overridable_functions
from torch._functorch import config
from torch._ops import HigherOrderOperator
from torch.overrides import TorchFunctionMode

from fpmix_torch._compat import function_modes

# The body of a checkpoint or a `cond` may change nothing outside it, and the tracer counts entering a mode as such a
# change, even if the body leaves it again. `with_side_effects(function, *args)` lifts that check.
with_side_effects = _disable_side_effect_safety_checks_for_current_subtracer

_WITH_BODIES = ("tag_activation_checkpoint", "cond", "while_loop")


def show_to_modes(functions: Iterable[Callable[..., object]]) -> None:
    """The tracer hands a mode only the functions on a list, and that lacks a few, such as `grouped_mm`.

    The list serves the whole process, so this is the one thing of torch's that fpmix adds to.
    """
    get_overridable_functions().update(functions)


def has_bodies(func: object) -> bool:
    """Whether it is the operator that stands for a checkpoint or for control flow. Its functions are arguments."""
    return isinstance(func, HigherOrderOperator) and func.__name__ in _WITH_BODIES


class TracedMode(TorchFunctionMode):
    """A mode whose work is all in the graph once it has been traced.

    torch leaves a mode in force while the graph runs, so it would handle the compiler's own calls a second time.
    """

    def before_a_graph(self) -> None:
        """Is called as the mode is lifted."""


def prepare_this_graph() -> None:
    """For a `TracedMode` to call while it is being traced. It changes how this one graph is compiled and run."""
    comptime(_wrap_the_compiler)


def tracer_of(context: ComptimeContext) -> Any:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator()


def _wrap_the_compiler(context: ComptimeContext) -> None:
    output = tracer_of(context).output
    if "call_user_compiler" not in vars(output):
        output.call_user_compiler = functools.partial(_compiled, weakref.ref(output))


def _compiled(reference: Callable[[], Any], *args: object) -> Callable[..., object]:
    output = reference()
    # By default a graph that is compiled under autocast has its backward narrowed too, even where forward turned
    # autocast off. A float32 product would then get 16-bit gradients, which it does not in eager code.
    with config.patch(backward_pass_autocast="off"):
        graph = type(output).call_user_compiler(output, *args)
    # A mode that the traced code has entered itself is gone when the graph runs.
    was_in_force = any(isinstance(mode, TracedMode) for mode in output.torch_function_mode_stack)
    return functools.partial(_without_traced_modes, graph) if was_in_force else graph


def _without_traced_modes(graph: Callable[..., object], *inputs: object) -> object:
    modes = [function_modes.pop_mode() for _ in range(function_modes.mode_count())][::-1]
    for mode in modes:
        if isinstance(mode, TracedMode):
            mode.before_a_graph()
        else:
            function_modes.push_mode(mode)
    try:
        return graph(*inputs)
    finally:
        for _ in range(function_modes.mode_count()):
            function_modes.pop_mode()
        for mode in modes:
            function_modes.push_mode(mode)


def trace_only_inline(function: Callable[..., object], its_callees_too: bool) -> None:
    """After a graph break, no compilation starts at this function. `torch.compiler.disable` would stop inlining too.

    A function has room for eight compilations, which one that serves every module or operation would soon use up.
    """
    callees = FrameAction.SKIP if its_callees_too else FrameAction.DEFAULT
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, callees))


def with_own_code(function: Callable[..., object], name: str, qualified_name: str) -> Callable[..., object]:
    """A copy of a plain function that has its own room for compilations, which the tracer keeps in the code object."""
    return FunctionType(function.__code__.replace(co_qualname=qualified_name), function.__globals__, name)
