"""fpmix's loss scaler under Lightning."""

import contextlib
from collections.abc import Generator

from lightning.pytorch.plugins import MixedPrecision, Precision
from lightning.pytorch.utilities import GradClipAlgorithmType
from torch.optim import Optimizer

from fpmix_torch._scaling.clipping import clip_grad_norm_
from fpmix_torch._scaling.grad_scaler import GradScaler

__all__ = ["ScaledPrecision"]


class ScaledPrecision(MixedPrecision):
    """A plugin that scales, clips, skips, saves and resumes with this scaler or a new one.

    It turns on no autocast, since the model's policy sets the precisions.
    """

    def __init__(self, scaler: GradScaler | None = None) -> None:
        if not isinstance(scaler, GradScaler | None):
            raise TypeError(f"scaler must be an fpmix_torch.GradScaler, not {type(scaler).__name__}.")
        self._own = GradScaler() if scaler is None else scaler
        self._own._allows_repeated_unscale = True
        super().__init__("16-mixed", "cpu", self._own)

    @contextlib.contextmanager
    def forward_context(self) -> Generator[None, None, None]:
        yield

    def clip_gradients(
        self,
        optimizer: Optimizer,
        clip_val: float = 0.0,
        gradient_clip_algorithm: GradClipAlgorithmType = GradClipAlgorithmType.NORM,
    ) -> None:
        """Unscales first, which Lightning leaves undone for a fused optimizer, and in manual optimization."""
        if clip_val > 0:
            self._own.unscale_(getattr(optimizer, "optimizer", optimizer))
            Precision.clip_gradients(self, optimizer, clip_val, gradient_clip_algorithm)

    def clip_grad_by_norm(self, optimizer: Optimizer, clip_val: float) -> None:
        clip_grad_norm_(self.main_params(optimizer), clip_val)
