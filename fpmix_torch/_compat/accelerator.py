"""What fpmix uses of Hugging Face's `Accelerator`, which ships no types, and the one member that it keeps private."""

import enum
from collections.abc import Callable
from typing import Protocol

from torch.optim import Optimizer


class Accelerator(Protocol):
    mixed_precision: str
    distributed_type: enum.Enum
    is_fsdp2: bool
    sync_gradients: bool
    scaler: object
    unscale_gradients: Callable[..., None]
    clip_grad_norm_: Callable[..., object]
    _optimizers: list[Optimizer]


def prepared_optimizers(accelerator: Accelerator) -> list[Optimizer]:
    """Those that went through `prepare`: what `unscale_gradients()` means when it is given none."""
    return accelerator._optimizers
