"""The private members of `torch.amp.GradScaler`, which libraries that are built on it read."""

import abc
from typing import Any, Protocol

import torch
from torch import Tensor

from fpmix_kernels.scale_rule import ScalerState, ScaleRule


class _LossScale(Protocol):
    rule: ScaleRule
    state: ScalerState
    placed: bool


class GradScalerInternals(torch.amp.GradScaler):
    """Answers for those members from fpmix's own state. It leaves out torch's `__init__`, which would set them."""

    _loss_scale: _LossScale

    def __init__(self, device_type: str, enabled: bool) -> None:
        self._device = device_type
        self._enabled = enabled

    def is_enabled(self) -> bool:
        # The same as torch's, which lies in a module that `torch.compile` refuses to trace.
        return self._enabled

    @abc.abstractmethod
    def _found_inf(self, optimizer: torch.optim.Optimizer) -> Tensor | None:
        """Whether the optimizer's gradients overflowed, if they have been checked in this step."""

    @property
    def _scale(self) -> Tensor | None:  # type: ignore[override]
        return self._loss_scale.state.loss_scale if self._loss_scale.placed else None

    _init_scale = property(lambda self: self._loss_scale.rule.init_scale)
    _growth_factor = property(lambda self: self._loss_scale.rule.growth_factor)
    _backoff_factor = property(lambda self: self._loss_scale.rule.backoff_factor)
    _growth_interval = property(lambda self: self._loss_scale.rule.growth_interval)
    _growth_tracker = property(lambda self: self._loss_scale.state.growth_tracker)

    def _get_growth_tracker(self) -> int:
        return int(self._loss_scale.state.growth_tracker)

    def _found_inf_per_device(self, optimizer: torch.optim.Optimizer) -> dict[Any, Tensor]:
        found_inf = self._found_inf(optimizer)
        return {} if found_inf is None else {found_inf.device: found_inf.float()}
