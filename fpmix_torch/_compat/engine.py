"""Autograd's engine, whose queue is the only way to run something as a backward pass ends. DDP and FSDP2 use it too."""

from collections.abc import Callable

import torch


def at_end_of_backward(work: Callable[[], None]) -> None:
    """For a hook that runs during backward. What is queued runs in order, and may queue more."""
    torch.autograd.Variable._execution_engine.queue_callback(work)
