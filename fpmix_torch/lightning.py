"""fpmix's loss scaler under Lightning."""

import contextlib
from typing import Any

from lightning.pytorch.plugins import MixedPrecision

from fpmix_torch._scaling import gradients
from fpmix_torch._scaling.grad_scaler import GradScaler

__all__ = ["ScaledPrecision"]


class ScaledPrecision(MixedPrecision):
    """A plugin that scales, clips, skips, saves and resumes with this scaler or a new one.

    It turns on no autocast, since the model's policy sets the precisions.
    """

    def __init__(self, scaler: GradScaler | None = None) -> None:
        if not isinstance(scaler, GradScaler | None):
            raise TypeError(f"scaler must be an fpmix_torch.GradScaler, not {type(scaler).__name__}.")
        super().__init__("16-mixed", "cpu", GradScaler() if scaler is None else scaler)

    def forward_context(self) -> Any:
        return contextlib.nullcontext()

    def clip_grad_by_norm(self, optimizer: Any, clip_val: float) -> None:
        gradients.clip_grad_norm_(self.main_params(optimizer), clip_val)
