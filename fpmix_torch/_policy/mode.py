"""The function mode that gives each product its precision."""

import dataclasses
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fpmix.config import Policy, rules
from fpmix.config.explanation import Product, Untouched
from fpmix.config.policy import decide
from fpmix.config.precision import DTYPE_NAMES
from fpmix.config.weights import Kind, weight_of
from fpmix_torch._policy import functions, marks

DTYPES = {precision: getattr(torch, name) for precision, name in DTYPE_NAMES.items()}
_HALF = (torch.float16, torch.bfloat16)

# torch.compile cannot trace a glob, and need not.
torch.compiler.assume_constant_result(rules.matches)


@dataclasses.dataclass(eq=False)
class Wrapping:
    """What all the modules of one wrapped model share."""

    policy: Policy
    aliases: dict[str, tuple[str, ...]]
    """Every name of each parameter that has several."""
    warned: set[Untouched] = dataclasses.field(default_factory=set)
    rows: list[Product | Untouched] | None = None
    """Where `explain` collects what happens."""

    @property
    def ambient(self) -> str:
        """The precision that autocast is set to."""
        return self.policy.compute

    @property
    def needs_weights(self) -> bool:
        """Whether it matters which parameter a product uses."""
        return bool(self.policy.rules) or self.policy.activations is not None or self.rows is not None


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
        if func in functions.PRODUCTS:
            return self._product(func, args, kwargs)
        if func in functions.COMPOSITES:
            with self:
                return functions.COMPOSITES[func](*args, **kwargs)
        if func in functions.NORMS and not _has_half_statistics(func, args, kwargs):
            args = (*args[:1], *_cast(args[1:], torch.float32, _HALF))
            kwargs = {key: x if key == "input" else _cast(x, torch.float32, _HALF) for key, x in kwargs.items()}
        result = func(*args, **kwargs)
        if self.tracks and isinstance(result, Tensor | tuple | list):
            operands = functions.tensors_in(args[:1] if func in functions.LIKE else [*args, *kwargs.values()])
            marks.mark_result(functions.KINDS.get(func, Kind.OTHER), operands, result)
        return result

    def _product(self, func: Any, args: Any, kwargs: Any) -> Any:
        signature = functions.PRODUCTS[func]
        factors = functions.factors(signature, args, kwargs)
        if len(factors) < 2:
            return func(*args, **kwargs)
        weight, names = weight_of([marks.origin(x) for x in factors]) if self.tracks else (None, ())
        path = names[0] if names else None
        compute, rule = decide(self.wrapping.policy, names)
        ambient, device = self.wrapping.ambient, factors[0].device.type

        if ambient != "fp32" and not torch.is_autocast_enabled(device):
            self._note(Untouched(signature.name, path, "the model turns autocast off around it"), warn=False)
            return func(*args, **kwargs)
        if compute == ambient != "fp32" or kwargs.get("out") is not None or signature.name.endswith("_"):
            result = func(*args, **kwargs)
        else:
            result = _run_in(DTYPES[compute], device, func, args, kwargs)

        dtype = functions.tensors_in([result])[0].dtype
        if dtype != DTYPES[compute]:
            reason = f"it computes in {str(dtype).removeprefix('torch.')}, which autocast leaves as it is here"
            self._note(Untouched(signature.name, path, reason), warn=True)
        elif self.rows is not None:
            shape = tuple(factors[1 if weight is None else weight].shape)
            self.rows.append(Product(signature.name, path, shape, compute, rule))
        if compute != ambient:
            # Only the ambient half type may flow on: the model's other operations cannot mix two.
            result = _cast(result, torch.float32, _HALF) if dtype != DTYPES[ambient] else result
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


def _run_in(dtype: torch.dtype, device: str, func: Any, args: Any, kwargs: Any) -> Any:
    floats = (*_HALF, torch.float32)
    with torch.autocast(device, enabled=False):
        return func(*_cast(args, dtype, floats), **{key: _cast(x, dtype, floats) for key, x in kwargs.items()})


def _cast(value: Any, to: torch.dtype, only: tuple[torch.dtype, ...]) -> Any:
    if isinstance(value, Tensor):
        return value.to(to) if value.dtype in only else value
    if type(value) in (list, tuple):
        return type(value)([_cast(x, to, only) for x in value])
    return value


def _has_half_statistics(norm: Any, args: Any, kwargs: Any) -> bool:
    """Those are updated in place, so they cannot be widened, and the weights must match them."""
    position = functions.RUNNING_MEAN.get(norm, len(args))
    mean = args[position] if position < len(args) else kwargs.get("running_mean")
    return mean is not None and mean.dtype in _HALF
