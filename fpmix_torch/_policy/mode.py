"""The function mode that gives each product its precision."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fpmix_core.policy import rules
from fpmix_core.policy.decision import Decision, Description, Exemption, Form, decide
from fpmix_core.policy.explanation import Product, Untouched
from fpmix_core.policy.policy import Policy, without_fp8
from fpmix_core.policy.recipe import Recipe
from fpmix_core.policy.weights import Kind
from fpmix_kernels.formats import dtype_name
from fpmix_kernels.pickling import pickled_as
from fpmix_torch._compat import function_modes, recomputation
from fpmix_torch._ops import dot
from fpmix_torch._policy import functions, half_weights, marks, products
from fpmix_torch._policy.calls import ProductCall
from fpmix_torch._policy.functions import Args, Function, Kwargs
from fpmix_torch._policy.products import DTYPES

# torch.compile cannot trace a glob, and need not.
torch.compiler.assume_constant_result(rules.matches)


class ProductObserver(Protocol):
    """What runs the products during an audit."""

    def run(self, call: ProductCall, decision: Decision) -> object: ...

    def follow(self, func: Function, operands: list[Tensor], result: object) -> None:
        """Is told of each other operation, once that has run."""


@pickled_as("fpmix_torch._Wrapping")
@dataclasses.dataclass(eq=False)
class Wrapping:
    """What all the modules of one wrapped model share."""

    policy: Policy
    aliases: dict[str, tuple[str, ...]]
    """Every name of each parameter that has several."""
    warned: set[Untouched] = dataclasses.field(default_factory=set)
    rows: list[Product | Untouched] | None = None
    """Where `explain` collects what happens."""
    passive: bool = False
    """For layers that set their own precisions."""
    observer: ProductObserver | None = None
    has_thin_layers: bool = False
    """Whether a layer may have one input feature. Only its weight tells its product from a position table."""

    @property
    def ambient(self) -> str:
        """The precision that autocast is set to."""
        ambient = without_fp8(self.policy.compute)
        # In an audit, autocast only shows where the model turns it off. What sees it anyway must not underflow.
        return "bf16" if self.observer is not None and ambient == "fp16" else ambient

    @property
    def needs_weights(self) -> bool:
        """Whether it matters which parameter a product uses."""
        policy = self.policy
        if policy.rules or policy.activations or isinstance(policy.compute, Recipe):
            return True
        return self.has_thin_layers or self.observer is not None or self.rows is not None


class PolicyMode(TorchFunctionMode):
    """One per thread at most. A nested model with a policy of its own swaps `wrapping` while it runs."""

    def __init__(self, wrapping: Wrapping, device: str) -> None:
        super().__init__()
        self.wrapping = wrapping
        self.device = device
        self.tracks = wrapping.needs_weights
        self.rows = wrapping.rows

    def __torch_function__(
        self, func: Function, types: tuple[type, ...], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        kwargs = kwargs or {}
        wrapping = self.wrapping
        if wrapping.passive:
            return func(*args, **kwargs)
        if func in functions.PRODUCTS:
            call = ProductCall(func, args, kwargs)
            # An einsum of one factor only rearranges or sums it.
            if len(call.factors) > 1:
                return self._product(call)
        if func in functions.COMPOSITES:
            with self:
                return functions.COMPOSITES[func](types, args, kwargs)
        if func is dot.dot_in:
            return self._fp8_product(args, kwargs)
        if wrapping.observer is not None:
            return self._observed(wrapping.observer, func, args, kwargs)
        if func is Tensor.unflatten and torch.compiler.is_compiling():
            func = torch.unflatten  # torch.compile cannot trace the method under a mode.
        if func in half_weights.HANDLERS:
            result = half_weights.HANDLERS[func](func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        if self.tracks and isinstance(result, (Tensor, tuple, list)):
            marks.mark_result(functions.KINDS.get(func, Kind.OTHER), functions.operands(func, args, kwargs), result)
        return result

    def _product(self, call: ProductCall) -> object:
        wrapping, ambient = self.wrapping, self.wrapping.ambient
        first = call.factors[0]
        device = "cpu" if first.is_cpu else first.device.type
        is_exempt = ambient != "fp32" and not torch.is_autocast_enabled(device)
        product = call.describe(self.tracks, Exemption.AUTOCAST_OFF if is_exempt else None)
        decision = decide(wrapping.policy, product)

        if wrapping.observer is not None:
            self._carry_into_checkpoints()
            with torch.autocast(device, enabled=False):
                result = wrapping.observer.run(call, decision)
        elif products.autocast_suffices(call, product, decision, ambient):
            result = call.func(*call.args, **call.kwargs)
            self._report(call, _as_it_ran(decision, result))
        else:
            # Under an fp32 policy, an fp32 product is recomputed alike with no help.
            if not (decision.compute == ambient == "fp32" or torch.compiler.is_compiling()):
                self._carry_into_checkpoints()
            result = products.run(call, decision, ambient)
            self._report(call, decision)
        if self.tracks:
            marks.mark_result(Kind.PRODUCT, call.factors, result)
        return result

    def _fp8_product(self, args: Args, kwargs: Kwargs) -> Tensor:
        """A call of `ops.dot`, or of fpmix's own layer."""
        if self.rows is not None:
            product = Description(Form.CONTRACTION, (None, marks.origin(args[1])), exemption=Exemption.OWN_RECIPE)
            self.rows.append(decide(self.wrapping.policy, product).row("dot", ()))
        return dot.dot_in(*args, **kwargs)

    def _observed(self, observer: ProductObserver, func: Function, args: Args, kwargs: Kwargs) -> object:
        """An operation of an audit that is no product."""
        if torch.is_autocast_enabled(self.device):
            with torch.autocast(self.device, enabled=False):
                result = func(*args, **kwargs)
            if isinstance(result, Tensor) and result.grad_fn is not None:
                self._carry_into_checkpoints()
        else:
            result = func(*args, **kwargs)
        if isinstance(result, (Tensor, tuple, list)):
            operands = functions.operands(func, args, kwargs)
            marks.mark_result(functions.KINDS.get(func, Kind.OTHER), operands, result)
            observer.follow(func, operands, result)
        return result

    def _carry_into_checkpoints(self) -> None:
        """A checkpointed module enters its policy again by itself. A plain function cannot."""
        recomputation.recompute_inside(functools.partial(entered, self.wrapping, self.device), run_forward.__code__)

    def _report(self, call: ProductCall, decision: Decision) -> None:
        if self.rows is not None:
            shown = call.factors[1 if decision.weight is None else decision.weight]
            shape = () if decision.reason else tuple(shown.shape)
            self.rows.append(decision.row(call.name, shape))
        elif decision.warns and not torch.compiler.is_compiling():
            row = decision.row(call.name, ())
            if isinstance(row, Untouched) and row not in self.wrapping.warned:
                self.wrapping.warned.add(row)
                warnings.warn(row.warning(), stacklevel=4)


def _as_it_ran(decision: Decision, result: object) -> Decision:
    """Autocast may not deliver: the model can set it to another type, and each device has its own list."""
    if not isinstance(decision.compute, str):
        return decision
    dtype = (result if isinstance(result, Tensor) else functions.tensors_in([result])[0]).dtype
    if dtype is DTYPES[decision.compute]:
        return decision
    reason = f"it computes in {dtype_name(dtype)}, which autocast leaves as it is here"
    return Decision(None, decision.weight, decision.path, reason=reason, warns=True)


def active_mode() -> PolicyMode | None:
    for mode in function_modes.active_modes():
        if isinstance(mode, PolicyMode):
            return mode
    return None


def entered(wrapping: Wrapping, device: str) -> contextlib.AbstractContextManager[object]:
    """A context in which `wrapping` governs the products."""
    mode = active_mode()
    return PolicyMode(wrapping, device) if mode is None else _swapped(mode, wrapping)


@contextlib.contextmanager
def _swapped(mode: PolicyMode, wrapping: Wrapping) -> Iterator[None]:
    outer = mode.wrapping, mode.tracks
    mode.wrapping, mode.tracks = wrapping, mode.tracks or wrapping.needs_weights
    try:
        yield
    finally:
        mode.wrapping, mode.tracks = outer


def run_forward(module: torch.nn.Module, own: Callable[..., object] | None, args: Args, kwargs: Kwargs) -> object:
    """The module's `forward` as it was before the wrap. The search for checkpoints ends at this function's frame."""
    if own is not None:
        return own(*args, **kwargs)
    return type(module).forward(module, *args, **kwargs)
