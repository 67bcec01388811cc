"""Runs work at the very end of a backward pass, after DDP's and FSDP2's own."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves


def after_this(work: Callable[[], None]) -> None:
    """For a hook that runs during backward. Queued twice over, `work` comes after what others have yet to queue."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(work))


def at_start(output: Any, hook: Callable[[], None]) -> None:
    """Calls `hook` when a backward pass first reaches a model's output."""
    if tensors := [x for x in tensors_of(output) if x.requires_grad]:
        torch.autograd.graph.register_multi_grad_hook(tensors, lambda _: hook(), mode="any")


def tensors_of(tree: Any) -> Iterator[Tensor]:
    for leaf in tree_leaves(tree):
        if isinstance(leaf, Tensor):
            yield leaf
        elif dataclasses.is_dataclass(leaf):
            yield from tensors_of([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
