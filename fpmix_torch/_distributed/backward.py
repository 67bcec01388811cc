"""Runs work at the very end of a backward pass, after DDP's and FSDP2's own."""

import dataclasses
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fpmix_torch._compat.engine import at_end_of_backward
from fpmix_torch._compat.pytree import tree_leaves


def at_end(work: Callable[[], None]) -> None:
    """For a hook that runs during backward. Queued twice over, `work` comes after what others have yet to queue."""
    at_end_of_backward(lambda: at_end_of_backward(work))


def at_start(output: object, hook: Callable[[], None]) -> None:
    """Calls `hook` when a backward pass first reaches a model's output."""
    if tensors := [x for x in tensors_of(output) if x.requires_grad]:
        torch.autograd.graph.register_multi_grad_hook(tensors, lambda _: hook(), mode="any")


def tensors_of(tree: object) -> Iterator[Tensor]:
    for leaf in tree_leaves(tree):
        if isinstance(leaf, Tensor):
            yield leaf
        elif dataclasses.is_dataclass(leaf):
            yield from tensors_of([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
