"""All that fpmix's optimizers have in common. A subclass adds its settings, its state's storage and its kernel."""

import abc
import copy
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from fpmix_core.optim import levels
from fpmix_core.optim.levels import Level
from fpmix_kernels import formats, moments, scale_rule
from fpmix_kernels.backends.portable import adam as portable
from fpmix_kernels.moments import GradientCheck
from fpmix_torch._backends import namespace as xp
from fpmix_torch._compat import optimizers as compat
from fpmix_torch._ops import shards
from fpmix_torch._state import fp8_gradient, gradients
from fpmix_torch._state.optimizers import UnscalingOptimizer

Group = dict[str, Any]
State = dict[str, Tensor]
# A parameter that is about to be stepped: its group, itself, and its number, which seeds its rounding.
Pending = tuple[Group, Tensor, int]

_FLOATS = {getattr(torch, name) for name in formats.FLOATS}


class Storage(Protocol):
    """How an optimizer keeps one parameter's state. `number` names the parameter in an error."""

    def check_shards(self, weight: Tensor, level: Level) -> None:
        """Raises if the state cannot be sharded as the weight is."""

    def initial(self, weight: Tensor, level: Level) -> State: ...

    def is_ready(self, state: Mapping[str, Tensor], weight: Tensor, level: Level) -> bool:
        """Whether the kernel can take `state` as it is."""

    def check(self, state: Mapping[str, Tensor], weight: Tensor, level: Level, number: int) -> None:
        """Raises unless `placed` would make `state` ready."""

    def placed(self, state: Mapping[str, Tensor], weight: Tensor) -> State: ...

    def check_convertible(self, state: Mapping[str, Tensor], weight: Tensor, number: int) -> None:
        """Raises unless `state` is the stock optimizer's, or this one's at any level."""

    def converted(self, state: Mapping[str, Tensor], weight: Tensor, level: Level) -> State: ...


def own_settings(opt_level: str, max_norm: float | None = None, seed: int = 0) -> Group:
    """What fpmix adds to each of torch's parameter groups."""
    return {"opt_level": opt_level, "max_norm": max_norm, "seed": seed, "fpmix_format": moments.FORMAT}


class FusedOptimizer(UnscalingOptimizer):
    """Checks everything before it changes anything, then unscales, clips and updates in one pass, or skips."""

    _storage: ClassVar[Storage]

    _last_check: GradientCheck | None = None
    _warned_of_skip = False

    def __init__(self, params: ParamsT, defaults: Group, opt_level: str, max_norm: float | None, seed: int) -> None:
        # Past the stock class, which a subclass inherits from only so that it passes for one.
        Optimizer.__init__(self, params, defaults | own_settings(opt_level, max_norm, seed))

    @classmethod
    @abc.abstractmethod
    def _check_settings(cls, group: Group, level: Level) -> None:
        """Raises if one of the algorithm's own settings is bad."""

    @classmethod
    @abc.abstractmethod
    def _check_same_algorithm(cls, saved: Group, own: Group) -> None:
        """Raises if a saved group is another kind of optimizer's."""

    @abc.abstractmethod
    def _update(self, pending: list[Pending], check: GradientCheck, seed: int) -> None:
        """Runs the kernel on parameters whose state is ready. If `check.found_inf`, it must change nothing."""

    @classmethod
    def _check_group(cls, group: Group, first: Group) -> Level:
        """Returns the group's level."""
        level = levels.as_level(group["opt_level"])
        cls._check_settings(group, level)
        levels.as_seed(group["seed"])
        if group["max_norm"] is not None:
            scale_rule.as_max_norm(group["max_norm"])
        for name in ("max_norm", "seed"):
            if group[name] != first[name]:
                raise ValueError(f"{name} is for the whole optimizer, but its groups differ in it. Give all the same.")
        return level

    @classmethod
    def _check_weight(cls, weight: Tensor, level: Level) -> None:
        formats.check_float("each parameter", weight.dtype)
        cls._storage.check_shards(weight, level)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            level = self._check_group(self.param_groups[-1], self.param_groups[0])
            for weight in self.param_groups[-1]["params"]:
                self._check_weight(weight, level)
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    @property
    def grad_norm(self) -> Tensor | None:
        """The L2 norm of the last `step`'s gradients, before `max_norm`."""
        return None if self._last_check is None else self._last_check.norm

    @property
    def step_was_skipped(self) -> bool:
        return self._last_check is not None and bool(self._last_check.found_inf)

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._step()
        return loss

    def _step(self) -> None:
        pending = list(self._pending())
        if not pending:
            return
        check = self._check_gradients(pending)
        # Off the CPU, reading the flag would wait for the device. There the kernel skips.
        if not (check.found_inf.is_cpu and check.found_inf):
            state = self.state
            for group, weight, _ in pending:
                if not state[weight]:
                    state[weight].update(self._storage.initial(weight, levels.as_level(group["opt_level"])))
            self._update(pending, check, levels.as_seed(self.param_groups[0]["seed"]))
        self._finish_step(check)

    @torch.compiler.disable
    def _finish_step(self, check: GradientCheck) -> None:
        self._last_check = check
        fp8_gradient.consume(weight for group in self.param_groups for weight in group["params"])

    def _pending(self) -> Iterator[Pending]:
        """Each parameter that has a gradient, once it and its state are known to be fit."""
        storage = self._storage
        numbers: dict[int, int] = {}
        for group in self.param_groups:
            level = self._check_group(group, self.param_groups[0])
            for weight in group["params"]:
                if id(weight) in numbers:
                    continue
                numbers[id(weight)] = number = len(numbers)
                if (grad := weight.grad) is None:
                    continue
                if weight.dtype not in _FLOATS or grad.dtype not in _FLOATS:
                    self._check_weight(weight, level)
                    formats.check_float("each gradient", grad.dtype)
                if grad.layout != torch.strided or grad.shape != weight.shape or grad.device != weight.device:
                    raise TypeError(
                        f"parameter {number} needs a dense gradient of its shape. For sparse ones, use SparseAdam."
                    )
                if shards.layout(grad) != shards.layout(weight):
                    raise ValueError(
                        f"parameter {number} and its gradient are sharded differently. First do:\n"
                        "    p.grad = p.grad.redistribute(placements=p.placements)"
                    )
                state = self.state.get(weight)
                if state and not storage.is_ready(state, weight, level):
                    storage.check(state, weight, level, number)
                    state.update(storage.placed(state, weight))
                yield group, weight, number

    def _check_gradients(self, pending: list[Pending]) -> GradientCheck:
        """The scaler's check if it still holds, or else a new one. Either way with the factor for `max_norm`."""
        check = self._scaler_check
        if check is None or check.scale is None:
            found_inf, norm = gradients.measure(gradients.of(weight for _, weight, _ in pending))
            if check is not None:
                found_inf = found_inf | check.found_inf.to(found_inf.device)
            one = torch.ones_like(norm)
            check = GradientCheck(scale=one, factor=one, found_inf=found_inf, norm=norm)
            if found_inf.is_cpu and found_inf and not self._warned_of_skip:
                warnings.warn(
                    "a step was skipped for a non-finite gradient. Check the loss; step_was_skipped shows later skips.",
                    stacklevel=3,
                )
                self._warned_of_skip = True
        if (max_norm := self.param_groups[0]["max_norm"]) is not None:
            check = portable.clipped(xp, check, torch.full_like(check.norm, max_norm))
        return check

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads this class's state, or that of torch's own optimizer, which it converts to its level."""
        state_dict = compat.run_load_pre_hooks(self, copy.copy(state_dict))
        saved_groups = copy.deepcopy(state_dict["param_groups"])
        saved_sizes = [len(group["params"]) for group in saved_groups]
        own_sizes = [len(group["params"]) for group in self.param_groups]
        if saved_sizes != own_sizes:
            raise ValueError(
                f"the saved groups have {saved_sizes} parameters, but these have {own_sizes}. Build the same groups."
            )

        groups, states = [], {}
        for saved, own in zip(saved_groups, self.param_groups, strict=True):
            self._check_same_algorithm(saved, own)
            saved_by_fpmix = "fpmix_format" in saved
            if saved_by_fpmix:
                _check_same_format(saved, own)
            groups.append({**own, **saved, "params": own["params"], "opt_level": own["opt_level"], "fused": None})
            level = self._check_group(groups[-1], groups[0])
            for number, weight in zip(saved["params"], own["params"], strict=True):
                if not (state := state_dict["state"].get(number)):
                    continue
                if saved_by_fpmix:
                    self._storage.check(state, weight, level, number)
                    states[weight] = self._storage.placed(state, weight)
                else:
                    self._storage.check_convertible(state, weight, number)
                    states[weight] = self._storage.converted(state, weight, level)
        self.state.clear()
        self.state.update(states)
        self.param_groups = groups
        compat.run_load_post_hooks(self)


def _check_same_format(saved: Group, own: Group) -> None:
    if saved["fpmix_format"] != moments.FORMAT:
        raise ValueError(
            f"this optimizer was saved in format {saved['fpmix_format']}, not {moments.FORMAT}. Upgrade fpmix."
        )
    if levels.as_level(saved["opt_level"]).v_dtype != levels.as_level(own["opt_level"]).v_dtype:
        raise ValueError(
            f"this optimizer was saved at opt_level={saved['opt_level']!r}, not {own['opt_level']!r}. "
            "Load it at that level; initialize then converts it."
        )
