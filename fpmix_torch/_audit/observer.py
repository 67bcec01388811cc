"""Runs a product in float32, and records its statistics."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fpmix_core.audit.records import Record, Records, casts_of
from fpmix_core.policy.policy import Policy, decide, without_fp8
from fpmix_core.policy.recipe import Recipe
from fpmix_kernels import contraction
from fpmix_kernels.backends.portable.statistics import EXPONENTS, Meter
from fpmix_torch import ops
from fpmix_torch._audit.between import Between
from fpmix_torch._backends import namespace as xp
from fpmix_torch._policy import contractions, functions, marks

_METER = Meter(xp, ops, lambda x: x, lambda exponents: torch.bincount(exponents, minlength=EXPONENTS))


@dataclasses.dataclass
class Observer:
    records: Records
    target: Policy
    modules: list[str]
    between: Between = dataclasses.field(default_factory=lambda: Between(_METER.amax))

    def __call__(self, func: Any, args: Any, kwargs: Any, weight: int | None, names: Any, suits_fp8: bool) -> Any:
        signature = functions.PRODUCTS[func]
        name, factors = signature.name, functions.factors(signature, args, kwargs)
        plain = contractions.read(name, factors, args, kwargs)
        in_place = name.endswith("_") or kwargs.get("out") is not None
        unusual = any(
            x.dtype != torch.float32 or x.layout != torch.strided or x.is_nested or not x.numel() for x in factors
        )
        if in_place or unusual or (name == "einsum" and plain is not None and not plain.sums):
            return func(*args, **kwargs)
        compute = decide(self.target, names, suits_fp8).compute
        compute = compute if plain is not None else without_fp8(compute)
        weight = 1 if weight is None else weight
        record = self.records.of(name, names[0] if names else None, self.modules[-1], factors[weight].shape, compute)

        def as_written(*given: Tensor) -> Any:
            # By position, since one tensor may be several of the factors.
            remaining = [(id(old), new) for old, new in zip(factors, given, strict=True)]

            def swapped(x: Tensor) -> Tensor:
                found = [i for i, (key, _) in enumerate(remaining) if key == id(x)]
                return remaining.pop(found[0])[1] if found else _with_gradient_noted(record, x)  # Such as a bias.

            new_args, new_kwargs = tree_map_only(Tensor, swapped, (args, kwargs))
            return func(*new_args, **new_kwargs)

        def as_matrices(x: Tensor, w: Tensor, flipped: bool) -> Tensor:
            return _measured(record, lambda x, w: x @ w.mT, (x, w if flipped else w.mT), ("x", "w"))

        if plain is None or not isinstance(compute, Recipe):
            # A recurrent layer has several weights.
            several = [len(factors) > 2 and (origin := marks.origin(x)) and origin.names for x in factors]
            roles = ["w" if i == weight or (i and several[i]) else "x" for i in range(len(factors))]
            result = _measured(record, as_written, factors, roles)
            if compute == "fp16":
                self.between.start(functions.tensors_in([result])[0], record)
            return result
        lhs, rhs = factors
        return contractions.run(
            plain, lhs, rhs, functools.partial(contraction.contract, xp, as_matrices, weight=weight)
        )


def _measured(record: Record, product: Callable[..., Any], factors: Sequence[Tensor], roles: Sequence[str]) -> Any:
    casts = casts_of(record.compute)

    def first_result(*given: Tensor) -> Tensor:
        return functions.tensors_in([product(*given)])[0]

    # Attention's dropout must draw the same numbers in both runs.
    with torch.no_grad(), torch.random.fork_rng({x.device for x in factors if x.is_cuda}):
        summaries, narrow = _METER.forward(first_result, factors, [casts[role] for role in roles], casts["output"])
    result = product(*(_with_gradient_noted(record, x) for x in factors))
    y = _tapped(functions.tensors_in([result])[0], lambda dy: record.add("dy", _METER.gradient(dy, casts["dy"])))
    for role, summary in zip((*roles, "output"), (*summaries, _METER.summary(y.detach(), narrow)), strict=True):
        record.add(role, summary)
    # A view would lose its hook if the model changed it in place.
    return y.clone() if result is y else result


def _with_gradient_noted(record: Record, x: Tensor) -> Tensor:
    if record.compute != "fp16" or x.dtype != torch.float32 or not (x.requires_grad and x.numel()):
        return x
    return _tapped(x.view_as(x), lambda grad: record.add_gradient(_METER.amax(grad)))


def _tapped(x: Tensor, on_gradient: Callable[[Tensor], None]) -> Tensor:
    if x.requires_grad and torch.is_grad_enabled():
        x.register_hook(lambda grad: None if grad is None else on_gradient(grad.detach()))
    return x
