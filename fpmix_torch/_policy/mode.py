"""The function mode that gives each product its precision."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fpmix_core.policy.decision import Decision, Description, Exemption, Form, decide
from fpmix_core.policy.explanation import Untouched
from fpmix_core.policy.weights import Kind
from fpmix_kernels.formats import dtype_name
from fpmix_torch._compat import dynamo, function_modes, recomputation
from fpmix_torch._compat.eager import are_transforms_active
from fpmix_torch._ops import dot, kept_casts
from fpmix_torch._policy import functions, half_weights, marks, products, slow_bf16
from fpmix_torch._policy.calls import ProductCall
from fpmix_torch._policy.functions import Args, Function, Kwargs
from fpmix_torch._policy.marks import any_among
from fpmix_torch._policy.products import DTYPES, Route
from fpmix_torch._policy.wrapping import ProductObserver, Wrapping

# Indexing is special only for a parameter.
_GET_ITEM = Tensor.__getitem__
_NO_TENSORS = frozenset({torch.Size, torch.dtype, torch.device, int, bool})


# Those that a policy need only run, and follow the weights through. It learns them as it meets them.
_ORDINARY: set[Function] = set()


def _learn(func: Function) -> None:
    is_special = func in functions.PRODUCTS or func in functions.COMPOSITES or func in half_weights.HANDLERS
    if not is_special:
        _ORDINARY.add(func)


class PolicyMode(dynamo.TracedMode):
    """One per thread at most. A nested model with a policy of its own swaps `wrapping` while it runs."""

    def __init__(self, wrapping: Wrapping, device: str) -> None:
        super().__init__()
        self.device = device
        self.rows = wrapping.rows
        self.latest = kept_casts.LatestInput()
        self.take_up(wrapping, wrapping.needs_weights)

    def take_up(self, wrapping: Wrapping, tracks: bool) -> None:
        self.wrapping = wrapping
        self.tracks = tracks
        self.needs_autocast = wrapping.ambient != "fp32"
        self.usual_wrapping = None if wrapping.passive or wrapping.is_a_trial else wrapping
        """`None` if no operation may take a quick path."""

    def before_a_graph(self) -> None:
        self.latest.entry = None
        # A checkpoint around compiled code must recompute it under this mode, or it would run another graph.
        self._carry_into_checkpoints()

    def __torch_function__(
        self, func: Function, types: tuple[type, ...], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        """Every operation of the model comes here, and so does each look at a shape. Most must be quick to pass."""
        if is_dynamo_compiling():
            dynamo.prepare_this_graph()
            return self._handle(func, types, args, kwargs or {})
        is_ordinary = func in _ORDINARY or (func is _GET_ITEM and type(args[0]) is Tensor)
        if not is_ordinary or self.usual_wrapping is None:
            if functions.only_reads(func) and not (kwargs and _writes(kwargs)):
                _learn(func)
            elif func is not dot.dot_in:
                self.latest.entry = None
            return self._handle(func, types, args, kwargs or {})
        if kwargs:
            if _writes(kwargs):
                self.latest.entry = None
            result = func(*args, **kwargs)
        else:
            result = func(*args)
        if self.tracks and type(result) not in _NO_TENSORS and (kwargs or any_among(args) or are_transforms_active()):
            _mark(func, args, kwargs or {}, result)
        return result

    def _handle(self, func: Function, types: tuple[type, ...], args: Args, kwargs: Kwargs) -> object:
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
        if is_dynamo_compiling() and dynamo.has_bodies(func):
            return self._with_bodies(func, args, kwargs)
        if func is dot.dot_in:
            return self._fp8_product(args)
        if wrapping.observer is not None:
            return self._observed(wrapping.observer, func, args, kwargs)
        if func is Tensor.unflatten and is_dynamo_compiling():
            func = torch.unflatten  # torch.compile cannot trace the method under a mode.
        if func in half_weights.HANDLERS:
            result = half_weights.HANDLERS[func](func, args, kwargs)
        else:
            result = func(*args, **kwargs)
        if self.tracks:
            _mark(func, args, kwargs, result)
        return result

    def _with_bodies(self, func: Function, args: Args, kwargs: Kwargs) -> object:
        """A mode is lifted for the call that it handles, and so for the bodies of a compiled checkpoint or `cond`."""
        dtype, is_enabled = torch.get_autocast_dtype(self.device), torch.is_autocast_enabled(self.device)

        def under_the_policy(body: Function, args: Args, kwargs: Kwargs) -> object:
            with torch.autocast(self.device, dtype, is_enabled), self:
                return body(*args, **kwargs)

        def inside(body: Function) -> Function:
            return lambda *args, **kwargs: dynamo.with_side_effects(under_the_policy, body, args, kwargs)

        # Their backward is traced here, and must not be narrowed.
        with torch.autocast(self.device, enabled=False):
            return func(*[inside(x) if callable(x) else x for x in args], **kwargs)

    def _product(self, call: ProductCall) -> object:
        device = "cpu" if call.factors[0].is_cpu else call.factors[0].device.type
        is_eager = not (torch.compiler.is_compiling() or are_transforms_active())
        route = self.route(call, device, is_eager)
        decision, factors, observer = route.decision, call.factors, self.wrapping.observer

        if is_eager and kept_casts.OPEN and observer is None:
            call = products.with_kept_weight(call, decision)
        if observer is not None:
            self._carry_into_checkpoints()
            with torch.autocast(device, enabled=False):
                result = observer.run(call, decision)
        elif route.avoids_bf16 and slow_bf16.is_worth_it(call):
            self._carry_into_checkpoints()
            result = slow_bf16.run(call)
            self._report(call, decision)
        elif route.autocast_suffices:
            result = call.func(*call.args, **call.kwargs)
            self._report(call, _as_it_ran(decision, result))
        else:
            # Under an fp32 policy, an fp32 product is recomputed alike with no help.
            if route.spec is not None or not decision.compute == route.ambient == "fp32":
                self._carry_into_checkpoints()
            result = products.run(call, route, self.latest if is_eager else None)
            self._report(call, decision)
        # With data among its factors, a product is no weight.
        if self.tracks and (not is_eager or call.destination is not None or all(map(marks.own_mark, factors))):
            marks.mark_result(Kind.PRODUCT, factors, result)
        return result

    def route(self, call: ProductCall, device: str, is_eager: bool) -> Route:
        """Eager code decides each kind of call once."""
        wrapping = self.wrapping
        is_exempt = self.needs_autocast and not torch.is_autocast_enabled(device)
        kind = call.kind() if is_eager else None
        if kind is not None and (route := wrapping.routes.get(key := (kind, device, is_exempt, self.tracks))):
            return route
        product = call.describe(self.tracks, Exemption.AUTOCAST_OFF if is_exempt else None)
        route = products.route_for(call, product, wrapping.policy, wrapping.ambient, device)
        if kind is not None:
            wrapping.routes[key] = route
        return route

    def _fp8_product(self, args: Args) -> Tensor:
        """A call of `ops.dot`, or of fpmix's own layer."""
        if self.rows is not None:
            product = Description(Form.CONTRACTION, (None, marks.origin(args[1])), exemption=Exemption.OWN_RECIPE)
            self.rows.append(decide(self.wrapping.policy, product).row("dot", ()))
        x, w, recipe, dtype, backend, _ = args
        return dot.dot_in(x, w, recipe, dtype, backend, self.latest)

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
        if not torch.compiler.is_compiling():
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
                warnings.warn(row.warning(), stacklevel=5)


def _writes(kwargs: Kwargs) -> bool:
    return "out" in kwargs or bool(kwargs.get("inplace"))


def _mark(func: Function, args: Args, kwargs: Kwargs, result: object) -> None:
    may_have_marks = is_dynamo_compiling() or are_transforms_active() or any_among((*args, *kwargs.values()))
    if may_have_marks and isinstance(result, (Tensor, tuple, list)):
        marks.mark_result(functions.KINDS.get(func, Kind.OTHER), functions.operands(func, args, kwargs), result)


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
    mode.take_up(wrapping, mode.tracks or wrapping.needs_weights)
    try:
        yield
    finally:
        mode.take_up(*outer)


def run_forward(module: torch.nn.Module, own: Callable[..., object] | None, args: Args, kwargs: Kwargs) -> object:
    """The module's `forward` as it was before the wrap. The search for checkpoints ends at this function's frame."""
    if own is not None:
        return own(*args, **kwargs)
    return type(module).forward(module, *args, **kwargs)


dynamo.trace_only_inline(run_forward, its_callees_too=False)
dynamo.trace_only_inline(PolicyMode.__torch_function__, its_callees_too=True)
