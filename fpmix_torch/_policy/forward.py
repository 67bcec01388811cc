"""`Forward`: how each module of a wrapped model enters its policy."""

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable
from types import CodeType, MethodType
from typing import Any

import torch
from torch import is_autocast_enabled, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.module_tracker import ModuleTracker

from fpmix_core.policy.casting import cast_tensors
from fpmix_kernels.pickling import pickled_as
from fpmix_torch._compat import dynamo, fsdp
from fpmix_torch._compat.function_modes import mode_at, mode_count
from fpmix_torch._policy import functions, marks, stock_layers
from fpmix_torch._policy.functions import Args, Kwargs
from fpmix_torch._policy.mode import PolicyMode, active_mode, entered, run_forward
from fpmix_torch._policy.products import DTYPES
from fpmix_torch._policy.wrapping import Wrapping

# It is never entered: it only tells whether backward is running.
_TRACKER = ModuleTracker()


# Where a module keeps its `Forward` for those who bind that one's function to the module, as Accelerate does.
REBOUND = "_fpmix_forward"


@pickled_as("fpmix_torch._Forward")
class Forward:
    """Its method `forward` stands in for a module's.

    Every submodule has one, because activation checkpointing calls them outside the root's `forward`. Under
    torch.compile it must not read `prefix` on its usual paths: each block has its own, and would compile anew.
    """

    def __init__(self, module: nn.Module, own: Callable[..., object] | None, wrapping: Wrapping, prefix: str) -> None:
        # The module holds this object, so a strong reference would keep both until the garbage collector runs.
        # `model.forward` must still work once the model is gone, and for that its attributes are enough.
        self._class: Any = type(module)
        self._attributes = vars(module)
        self.reference = weakref.ref(module, functools.partial(_break_cycle, self._attributes))
        self.own = own
        """The `forward` that the instance had, if it had one besides its class's."""
        self.wrapping = wrapping
        self.prefix = prefix
        self.is_root = not prefix
        self.shortcut = stock_layers.shortcut_for(type(module)) if own is None else None
        self.was_sharded = fsdp.is_sharded(type(module))
        self.examples: dict[str, str] = {}
        """What compiled code calls each of the module's own parameters."""
        self.ran_without_autocast = False
        """Whether the model has ever turned autocast off around this module."""

    def __getstate__(self) -> dict[str, Any]:
        kept = ("own", "wrapping", "prefix", "examples", "ran_without_autocast")
        return {"module": self.module(), **{name: getattr(self, name) for name in kept}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Forward.__init__(self, state["module"], state["own"], state["wrapping"], state["prefix"])
        self.examples = state.get("examples", {})
        self.ran_without_autocast = state["ran_without_autocast"]

    def module(self) -> nn.Module:
        module = self.reference()
        if module is None:
            module = object.__new__(self._class)
            module.__dict__ = self._attributes
        return module

    @property
    def forward(self) -> MethodType:
        """A method, because torch.compile knows any other callable only by its identity. Pickles name it."""
        if not vars(self):  # A pickle of this very method asks before it has set the state.
            return MethodType(_function_like(nn.Module.forward, is_bound=False), self)
        if self.own is None:
            return MethodType(_function_of_class(self._class), self)
        return MethodType(_function_like(self.own, is_bound=True), self)

    # A model that commit 8d42a6d pickled has this object itself for its `forward`.

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return _forward(self, *args, **kwargs)

    @property
    def __wrapped__(self) -> Callable[..., object]:
        return self.forward

    @property
    def __code__(self) -> CodeType:
        """torch.export asks for it."""
        return self.forward.__code__

    def has_new_parameters(self, module: nn.Module) -> bool:
        """FSDP2 swaps those of its module's parts too. It changes that module's class."""
        is_sharded = self.was_sharded or type(module) is not self._class
        return marks.has_unmarked_within(module) if is_sharded else marks.has_unmarked(module)

    def mark_new_parameters(self, module: nn.Module) -> None:
        if is_dynamo_compiling():
            for part in module.modules():
                examples = getattr(getattr(part, REBOUND, None), "examples", {})
                for name, parameter in part.named_parameters(recurse=False):
                    if name in examples:
                        marks.mark_for_compiled_code(parameter, examples[name])
            if not marks.has_unmarked_within(module):
                return
        self.wrapping.mark_parameters(module, self.prefix)

    def enter(self, args: Args, kwargs: Kwargs) -> object:
        """Runs a module that is not under its policy yet."""
        module, mode, wrapping = self.module(), active_mode(), self.wrapping
        if wrapping.passive:
            with entered(wrapping, "cpu"):
                return run_forward(module, self.own, args, kwargs)

        # A submodule gets here by a call of its own, or by a checkpoint, which has restored autocast.
        device = _device(module, args, kwargs)
        stays_on = not self.is_root and is_autocast_enabled(device)
        stays_off = self.ran_without_autocast and not stays_on and _TRACKER.is_bw
        enabled = wrapping.ambient != "fp32" and not stays_off
        if wrapping.needs_weights or (mode is not None and mode.tracks):
            # Without rules, a parameter's name decides nothing.
            renews_names = bool(wrapping.policy.rules) and (self.is_root or not is_dynamo_compiling())
            if renews_names or wrapping.is_a_trial or (mode is not None and mode.rows is not None):
                wrapping.mark_parameters(module, self.prefix)
            elif marks.has_unmarked_within(module):
                self.mark_new_parameters(module)
        dtype = DTYPES[wrapping.ambient] if enabled else None
        with torch.autocast(device, dtype=dtype, enabled=enabled), entered(wrapping, device):
            output = run_forward(module, self.own, args, kwargs)
        if self.is_root:
            return cast_tensors(torch, output, wrapping.policy.output)
        return cast_tensors(torch, output, "fp32") if enabled and not stays_on else output


def _forward(self: Any, /, *args: object, **kwargs: object) -> object:
    """Every module of a model comes here at each call, so every microsecond counts."""
    if type(self) is not Forward:
        self = getattr(self, REBOUND)
    module, wrapping = self.reference(), self.wrapping
    count = 0 if is_dynamo_compiling() else mode_count()
    mode: Any = mode_at(count - 1) if count else None
    is_usual = type(mode) is PolicyMode and mode.usual_wrapping is wrapping
    if not is_usual:
        mode = active_mode()
    if module is None or mode is None or mode.wrapping is not wrapping or wrapping.passive:
        return self.enter(args, kwargs)

    if mode.needs_autocast and not is_autocast_enabled(mode.device):
        self.ran_without_autocast = True
    elif is_usual and self.shortcut is not None and len(args) == 1 and not kwargs:
        result = self.shortcut(mode, module, args[0])
        if result is not None:
            return result
    if mode.tracks and self.has_new_parameters(module):
        self.mark_new_parameters(module)
    return run_forward(module, self.own, args, kwargs)


@functools.lru_cache(maxsize=256)
def _function_of_class(cls: type[nn.Module]) -> Callable[..., object]:
    return _function_like(cls.forward, is_bound=False)


def _function_like(original: Callable[..., object], is_bound: bool) -> Callable[..., object]:
    """`_forward`, with the original's signature."""
    function: Any = dynamo.with_own_code(_forward, "forward", getattr(original, "__qualname__", "forward"))
    function.__doc__ = original.__doc__
    # Not `__wrapped__`, which Accelerate follows to take off what others have put around a `forward`.
    with contextlib.suppress(ValueError):  # A built-in function may have no signature.
        signature = inspect.signature(original)
        owner = [inspect.Parameter("_fpmix_self", inspect.Parameter.POSITIONAL_ONLY)] if is_bound else []
        function.__signature__ = signature.replace(parameters=[*owner, *signature.parameters.values()])
    return function


def forward_of(module: nn.Module) -> Forward | None:
    forward = vars(module).get("forward")
    forward = forward.__self__ if isinstance(forward, MethodType) else forward
    return forward if isinstance(forward, Forward) else None


def put_on(module: nn.Module, wrapping: Wrapping, prefix: str) -> None:
    attributes, replaced = vars(module), forward_of(module)
    forward = rebound = Forward(
        module, attributes.get("forward") if replaced is None else replaced.own, wrapping, prefix
    )
    if (earlier := attributes.get(REBOUND)) not in (None, replaced):
        # Another library's function lies around the earlier one, and will call it with the module.
        rebound = Forward(module, earlier.own, wrapping, prefix)
    for path, _ in module.named_parameters(prefix, recurse=False, remove_duplicate=False):
        rebound.examples[path.rpartition(".")[2]] = wrapping.example_for(path)
    attributes.update({"forward": forward.forward, REBOUND: rebound})


def _break_cycle(attributes: dict[str, Any], _: object, names: tuple[str, ...] = ("forward", REBOUND)) -> None:
    """Runs as the module dies. That may be at exit, when no global name is left."""
    for name in names:
        attributes.pop(name, None)


def _device(module: nn.Module, args: Args, kwargs: Kwargs) -> str:
    """The accelerator's type if an input or a parameter is on one, else "cpu"."""
    inputs = functions.tensors_in([*args, *kwargs.values()])
    first = next(iter(module.parameters()), None)
    for tensor in inputs if first is None else [first, *inputs]:
        if tensor.device.type not in ("cpu", "meta"):
            return tensor.device.type
    return "cpu"
