"""fpmix's loss scaler under Hugging Face Accelerate, and so under the transformers `Trainer`."""

import functools
from collections.abc import Iterable, Sequence

from torch import Tensor
from torch.optim import Optimizer

from fpmix_torch._compat.accelerator import Accelerator, prepared_optimizers
from fpmix_torch._scaling.clipping import clip_grad_norm_
from fpmix_torch._scaling.grad_scaler import GradScaler

__all__ = ["use_scaler"]


def use_scaler(accelerator: Accelerator, scaler: GradScaler | None = None) -> GradScaler:
    """Makes an `Accelerator` scale, clip, skip, save and resume with this scaler or a new one, which it returns.

    Call it before `prepare`. For a `Trainer`, pass `trainer.accelerator` before `train`.
    """
    scaler = GradScaler() if scaler is None else scaler
    if not isinstance(scaler, GradScaler):
        raise TypeError(f"scaler must be an fpmix_torch.GradScaler, not {type(scaler).__name__}.")
    if not hasattr(accelerator, "unscale_gradients"):
        raise TypeError(f"accelerator is a {type(accelerator).__name__}. For a Trainer, pass trainer.accelerator.")
    if accelerator.mixed_precision != "no":
        raise ValueError("the model's policy sets the precisions. Leave out mixed_precision, fp16=True and bf16=True.")
    engine = accelerator.distributed_type.name
    if not (engine == "NO" or engine.startswith("MULTI_") or accelerator.is_fsdp2):
        raise ValueError(f"{engine} handles gradients in its own way. Use one device, DDP or FSDP2.")
    if prepared_optimizers(accelerator):
        raise ValueError("an optimizer is prepared already, and would go around the scaler. Call this before prepare.")
    # Accelerate learns of a skip from `step` not being called, and holds the schedule back.
    scaler._skips_on_host = True
    scaler._allows_repeated_unscale = True
    accelerator.scaler = scaler
    # Its own would unscale only under its own fp16, and so clip gradients that are still scaled.
    accelerator.unscale_gradients = functools.partial(_unscale, accelerator, scaler)
    accelerator.clip_grad_norm_ = functools.partial(_clip, accelerator)
    return scaler


def _unscale(
    accelerator: Accelerator, scaler: GradScaler, optimizer: Optimizer | Sequence[Optimizer] | None = None
) -> None:
    chosen = prepared_optimizers(accelerator) if optimizer is None else optimizer
    for each in chosen if isinstance(chosen, Sequence) else [chosen]:
        while hasattr(each, "optimizer"):
            each = each.optimizer
        scaler.unscale_(each)


def _clip(
    accelerator: Accelerator, parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2
) -> Tensor:
    if not accelerator.sync_gradients:
        raise RuntimeError("more microbatches are to come. Clip only under `if accelerator.sync_gradients:`.")
    accelerator.unscale_gradients()
    return clip_grad_norm_(parameters, max_norm, norm_type)
