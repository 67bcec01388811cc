"""Turns one of torch's optimizers into the fused one that replaces it, or a fused one to another level."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar, cast

from torch.optim import Optimizer

from fpmix_core.optim import levels
from fpmix_torch._compat import optimizers as compat
from fpmix_torch._optim.fused import FusedOptimizer, Group, own_settings

_Fused = TypeVar("_Fused", bound=type[FusedOptimizer])

# Exact classes only: a subclass may have a `step` of its own, which converting it would drop.
_REPLACEMENTS: dict[type[Optimizer], type[FusedOptimizer]] = {}
_ALWAYS_FUSED: Group = {"fused": None, "foreach": None}


def replaces(stock: type[Optimizer]) -> Callable[[_Fused], _Fused]:
    """Tells `initialize` to take this fused optimizer, and to turn a `stock` one into it."""

    def register(fused: _Fused) -> _Fused:
        _REPLACEMENTS[stock] = _REPLACEMENTS[fused] = fused
        return fused

    return register


@dataclasses.dataclass(frozen=True)
class Conversion:
    """In two parts, so that `initialize` can refuse an optimizer before it has touched the model."""

    optimizer: Optimizer
    new_class: type[FusedOptimizer]
    new_groups: list[Group]

    @classmethod
    def prepare(cls, optimizer: Optimizer, opt_level: str) -> "Conversion":
        """Makes every check, and changes nothing."""
        new_class = _REPLACEMENTS.get(type(optimizer))
        if new_class is None:
            raise TypeError(
                f"optimizer is a {type(optimizer).__name__}. Choose from: {_choices()}, or None for a new AdamW. "
                "Pass opt_level third, or by keyword."
            )
        if compat.has_foreign_step(optimizer):
            raise ValueError("something has replaced this optimizer's step. Call initialize before it does.")
        changes: Group = {"opt_level": opt_level, **_ALWAYS_FUSED}
        groups = [own_settings(opt_level) | group | changes for group in optimizer.param_groups]
        for group in groups:
            new_class._check_group(group, groups[0])
        weights = [weight for group in groups for weight in group["params"]]
        for number, weight in enumerate(weights):
            new_class._check_weight(weight, levels.as_level(opt_level))
            if state := optimizer.state.get(weight):
                new_class._storage.check_convertible(state, weight, number)
        return cls(optimizer, new_class, groups)

    def apply(self) -> FusedOptimizer:
        """Changes the optimizer in place, since schedulers hold the object itself."""
        optimizer, first = self.optimizer, self.new_groups[0]
        compat.change_class(optimizer, self.new_class)
        optimizer.defaults |= own_settings(first["opt_level"], first["max_norm"], first["seed"]) | _ALWAYS_FUSED
        for group, new_group in zip(optimizer.param_groups, self.new_groups, strict=True):
            group.update(new_group)
        level = levels.as_level(first["opt_level"])
        for weight, state in optimizer.state.items():
            if state:
                optimizer.state[weight] = self.new_class._storage.converted(state, weight, level)
        return cast(FusedOptimizer, optimizer)


def _choices() -> str:
    stock = [f"torch.optim.{kind.__name__}" for kind in _REPLACEMENTS if not issubclass(kind, FusedOptimizer)]
    fused = [f"fpmix_torch.{kind.__name__}" for kind in _REPLACEMENTS if issubclass(kind, FusedOptimizer)]
    return ", ".join(stock + fused)
