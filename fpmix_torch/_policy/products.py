"""Runs a product as it has been decided."""

from typing import TypeVar

import torch
from torch import Tensor

from fpmix_core.policy.decision import Decision, Description, Terms
from fpmix_core.policy.precision import DTYPE_NAMES
from fpmix_core.policy.recipe import Recipe
from fpmix_torch._ops import dot
from fpmix_torch._policy.calls import ProductCall
from fpmix_torch._policy.functions import tensors_in

Value = TypeVar("Value")

DTYPES: dict[str, torch.dtype] = {precision: getattr(torch, name) for precision, name in DTYPE_NAMES.items()}
HALF = (torch.float16, torch.bfloat16)
_FLOATS = (*HALF, torch.float32)


def autocast_suffices(call: ProductCall, product: Description, decision: Decision, ambient: str) -> bool:
    """Whether the call, made as it is under autocast to `ambient`, does what has been decided."""
    if product.exemption is not None or product.writes_into is not None:
        return True
    # torch turns an einsum that sums one term into a multiplication, which autocast does not see.
    is_narrowed = call.function.is_autocast and (product.terms is Terms.MANY or call.name != "einsum")
    return is_narrowed and decision.compute == ambient != "fp32"


def run(call: ProductCall, decision: Decision, ambient: str) -> object:
    """For a product that autocast would not get right. `ambient` is the precision that autocast is set to."""
    compute = decision.compute
    if compute is None:
        return run_as_written(call)
    if isinstance(compute, Recipe):
        weight = 1 if decision.weight is None else decision.weight
        dtype = DTYPES[ambient]
        return call.as_contractions(lambda lhs, rhs, axes: dot.contract(lhs, rhs, axes, weight, compute, dtype))
    result = _run_in(DTYPES[compute], call)
    # Only the ambient half type may flow on: the model's other operations cannot mix two.
    return result if compute == ambient else converted(result, torch.float32, HALF)


def run_as_written(call: ProductCall) -> object:
    """Its tensors may have come out of autocast in different types, which torch would refuse."""
    return _run_in(common_dtype(call), call)


def common_dtype(call: ProductCall) -> torch.dtype:
    """The narrowest of the three precisions that holds all of the call's tensors that are in one."""
    dtypes = [x.dtype for x in tensors_in([*call.args, *call.kwargs.values()]) if x.dtype in _FLOATS]
    return dtypes[0] if dtypes and all(dtype is dtypes[0] for dtype in dtypes) else torch.float32


def _run_in(dtype: torch.dtype, call: ProductCall) -> object:
    args = converted(call.args, dtype, _FLOATS)
    kwargs = {keyword: converted(x, dtype, _FLOATS) for keyword, x in call.kwargs.items()}
    with torch.autocast(call.factors[0].device.type, enabled=False):
        return call.func(*args, **kwargs)


def converted(value: Value, to: torch.dtype, only: tuple[torch.dtype, ...]) -> Value:
    """A tensor, or a list or tuple of values, with each tensor whose type is among `only` cast."""
    if isinstance(value, Tensor):
        return value.to(to) if value.dtype in only else value  # type: ignore[return-value]
    if isinstance(value, (list, tuple)) and type(value) in (list, tuple):
        return type(value)([converted(x, to, only) for x in value])
    return value
