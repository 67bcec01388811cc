"""The function mode that gives each product its precision."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fpmix_core.policy import rules
from fpmix_core.policy.explanation import Product, Untouched
from fpmix_core.policy.policy import Policy, decide, without_fp8
from fpmix_core.policy.precision import DTYPE_NAMES
from fpmix_core.policy.recipe import Recipe
from fpmix_core.policy.weights import SUMS_NOTHING, Kind, builds_a_weight, weight_of
from fpmix_kernels.pickling import pickled_as
from fpmix_torch._ops import dot
from fpmix_torch._policy import contractions, functions, marks, recomputation

DTYPES = {precision: getattr(torch, name) for precision, name in DTYPE_NAMES.items()}
_HALF = (torch.float16, torch.bfloat16)

# torch.compile cannot trace a glob, and need not.
torch.compiler.assume_constant_result(rules.matches)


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
    observer: Any = None
    """What runs the products during an audit."""

    @property
    def ambient(self) -> str:
        """The precision that autocast is set to."""
        return without_fp8(self.policy.compute)

    @property
    def needs_weights(self) -> bool:
        """Whether it matters which parameter a product uses."""
        policy = self.policy
        return (
            bool(policy.rules or policy.activations or self.observer)
            or isinstance(policy.compute, Recipe)
            or self.rows is not None
        )


class PolicyMode(TorchFunctionMode):
    """One per thread at most. A nested model with a policy of its own swaps `wrapping` while it runs."""

    def __init__(self, wrapping: Wrapping, device: str) -> None:
        super().__init__()
        self.wrapping = wrapping
        self.device = device
        self.tracks = wrapping.needs_weights
        self.rows = wrapping.rows

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.wrapping.passive:
            return func(*args, **kwargs)
        if func in functions.PRODUCTS:
            return self._product(func, args, kwargs)
        if func in functions.COMPOSITES:
            with self:
                return functions.COMPOSITES[func](*args, **kwargs)
        if func is dot.dot_in:
            _, names = weight_of([marks.origin(args[1])])
            self._note(Untouched("dot", names[0] if names else None, "it has an FP8 recipe of its own"), warn=False)
            return func(*args, **kwargs)
        if func in functions.NORMS and not _has_half_statistics(func, args, kwargs):
            args = (*args[:1], *_cast(args[1:], torch.float32, _HALF))
            kwargs = {key: x if key == "input" else _cast(x, torch.float32, _HALF) for key, x in kwargs.items()}
        if func is torch._weight_norm:
            args = _cast(args, torch.float32, _HALF)
        if func is Tensor.unflatten and torch.compiler.is_compiling():
            func = torch.unflatten  # torch.compile cannot trace the method under a mode.
        result = _look_up(func, args, kwargs) if func in functions.LOOKUPS else func(*args, **kwargs)
        if self.tracks and isinstance(result, Tensor | tuple | list):
            operands = functions.tensors_in(args[:1] if func in functions.LIKE else [*args, *kwargs.values()])
            marks.mark_result(functions.KINDS.get(func, Kind.OTHER), operands, result)
            if self.wrapping.observer:
                self.wrapping.observer.between.follow(func, operands, result)
        return result

    def _product(self, func: Any, args: Any, kwargs: Any) -> Any:
        signature = functions.PRODUCTS[func]
        factors = functions.factors(signature, args, kwargs)
        if len(factors) < 2:
            return func(*args, **kwargs)
        origins = [marks.origin(x) if self.tracks else None for x in factors]
        weight, names = weight_of(origins)
        path = names[0] if names else None
        suits_fp8 = not (signature.name.startswith("conv") or builds_a_weight(origins))
        if self.wrapping.observer:
            recomputation.carry(functools.partial(entered, self.wrapping, self.device))
            result = self.wrapping.observer(func, args, kwargs, weight, names, suits_fp8)
            marks.mark_result(Kind.PRODUCT, factors, result)
            return result
        compute, rule = decide(self.wrapping.policy, names, suits_fp8)
        ambient, device = self.wrapping.ambient, factors[0].device.type
        if ambient != "fp32" and not torch.is_autocast_enabled(device):
            self._note(Untouched(signature.name, path, "the model turns autocast off around it"), warn=False)
            return func(*args, **kwargs)

        if compute != ambient and not torch.compiler.is_compiling():
            recomputation.carry(functools.partial(entered, self.wrapping, self.device))
        contraction = None
        if isinstance(compute, Recipe) or signature.name == "einsum":
            contraction = contractions.read(signature.name, factors, args, kwargs)
        if contraction is not None and signature.name == "einsum" and not contraction.sums:
            self._note(Untouched(signature.name, path, SUMS_NOTHING), warn=False)
            return func(*args, **kwargs)

        result, reason = None, None
        if isinstance(compute, Recipe) and contraction is not None:
            result = _run_in_fp8(compute, DTYPES[ambient], weight, contraction, *factors)
        elif isinstance(compute, Recipe) and signature.name == "grouped_mm" and weight == 1:
            result = _grouped_in_fp8(compute, DTYPES[ambient], factors, args, kwargs)
        if result is None:
            precision = without_fp8(compute)
            if kwargs.get("out") is not None or signature.name.endswith("_"):
                result = func(*args, **kwargs)
            elif precision == ambient != "fp32" and signature.name != "grouped_mm":
                mixed = signature.name in functions.NOT_AUTOCAST and len({x.dtype for x in factors}) > 1
                result = _run_in(torch.float32, device, func, args, kwargs) if mixed else func(*args, **kwargs)
            else:
                result = _run_in(DTYPES[precision], device, func, args, kwargs)
            dtype = functions.tensors_in([result])[0].dtype
            if dtype != DTYPES[precision]:
                reason = f"it computes in {str(dtype).removeprefix('torch.')}, which autocast leaves as it is here"
            elif isinstance(compute, Recipe):
                reason = "FP8 needs a plain product of two dense tensors, so it computes in bfloat16"
            if precision != ambient and dtype != DTYPES[ambient]:
                # Only the ambient half type may flow on: the model's other operations cannot mix two.
                result = _cast(result, torch.float32, _HALF)

        if reason:
            self._note(Untouched(signature.name, path, reason), warn=True)
        elif self.rows is not None:
            shape = tuple(factors[1 if weight is None else weight].shape)
            self.rows.append(Product(signature.name, path, shape, str(compute), rule))
        if self.tracks:
            marks.mark_result(Kind.PRODUCT, factors, result)
        return result

    def _note(self, row: Untouched, warn: bool) -> None:
        if self.rows is not None:
            self.rows.append(row)
        elif warn and not torch.compiler.is_compiling() and row not in self.wrapping.warned:
            self.wrapping.warned.add(row)
            warnings.warn(row.warning(), stacklevel=4)


def active_mode() -> PolicyMode | None:
    for mode in torch.overrides._get_current_function_mode_stack():
        if isinstance(mode, PolicyMode):
            return mode
    return None


def entered(wrapping: Wrapping, device: str) -> Any:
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


def _run_in(dtype: torch.dtype, device: str, func: Any, args: Any, kwargs: Any) -> Any:
    floats = (*_HALF, torch.float32)
    with torch.autocast(device, enabled=False):
        return func(*_cast(args, dtype, floats), **{key: _cast(x, dtype, floats) for key, x in kwargs.items()})


def _run_in_fp8(recipe: Recipe, dtype: Any, weight: Any, contraction: Any, *factors: Tensor) -> Tensor | None:
    if any(x.dtype not in DTYPES.values() for x in factors):
        return None
    lhs, rhs = factors
    return contractions.run(contraction, lhs, rhs, lambda a, b, axes: dot.contract(a, b, axes, weight, recipe, dtype))


def _grouped_in_fp8(recipe: Recipe, dtype: Any, factors: list[Tensor], args: Any, kwargs: Any) -> Tensor | None:
    """Rows sorted by expert, times each expert's matrix."""
    (x, experts), options = factors, dict(zip(("offs", "bias", "out_dtype"), args[2:], strict=False)) | kwargs
    plain = options.get("bias") is None and options.get("out_dtype") is None and x.dtype in DTYPES.values()
    if (x.ndim, experts.ndim) != (2, 3) or options.get("offs") is None or not plain:
        return None
    *groups, unused = x.tensor_split(options["offs"].tolist())
    results = [dot.dot_in(rows, w, recipe, dtype) for rows, w in zip(groups, experts.unbind(), strict=True)]
    return torch.cat([*results, unused.new_zeros((len(unused), experts.shape[2]), dtype=dtype)])


def _cast(value: Any, to: torch.dtype, only: tuple[torch.dtype, ...]) -> Any:
    if isinstance(value, Tensor):
        return value.to(to) if value.dtype in only else value
    if type(value) in (list, tuple):
        return type(value)([_cast(x, to, only) for x in value])
    return value


def _look_up(func: Any, args: Any, kwargs: Any) -> Any:
    """Reads rows of a 16-bit weight through a float32 copy, so that their gradients are summed in float32."""
    at = functions.LOOKUPS[func]
    table = args[at] if at < len(args) else None
    if not (
        isinstance(table, nn.Parameter) and table.dtype in _HALF and table.requires_grad and torch.is_grad_enabled()
    ):
        return func(*args, **kwargs)
    in_place_or_sparse = kwargs.get("max_norm") is not None or kwargs.get("sparse")
    repeats_nothing = len(functions.tensors_in([*args, *kwargs.values()])) == 1
    if in_place_or_sparse or repeats_nothing or (at == 1 and table.is_cuda):  # CUDA's embeddings sum in float32.
        return func(*args, **kwargs)
    kwargs = {key: _cast(x, torch.float32, _HALF) for key, x in kwargs.items()}
    return func(*_cast(args, torch.float32, _HALF), **kwargs).to(table.dtype)


def _has_half_statistics(norm: Any, args: Any, kwargs: Any) -> bool:
    """Those are updated in place, so they cannot be widened, and the weights must match them."""
    position = functions.RUNNING_MEAN.get(norm, len(args))
    mean = args[position] if position < len(args) else kwargs.get("running_mean")
    return mean is not None and mean.dtype in _HALF
