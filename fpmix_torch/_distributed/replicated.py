"""Keeps the small parameters of a sharded model alike on all ranks. FSDP2 is told to leave them alone."""

import functools
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fpmix_torch._distributed import backward


class Replicated:
    """Gives them rank 0's values, and averages their gradients in float32 whenever FSDP2 reduces its own."""

    def __init__(self, model: nn.Module, names: Collection[str]) -> None:
        self.model, self.names = model, frozenset(names)
        self.syncs, self.queued, self.has_run = True, False, False
        if not any(p.is_meta for p in self.parameters()):
            self.broadcast()
        model.register_forward_pre_hook(self.before_forward)
        model.register_forward_hook(self.after_forward)
        own = model.set_requires_gradient_sync
        vars(model)["set_requires_gradient_sync"] = functools.partial(self.set_requires_gradient_sync, own)

    def parameters(self) -> list[nn.Parameter]:
        """By name, since `to_empty` replaces them."""
        return [p for name, p in self.model.named_parameters() if name in self.names]

    def broadcast(self) -> None:
        for p in self.parameters():
            dist.broadcast(p.detach(), 0)

    def set_requires_gradient_sync(self, own: Any, requires_gradient_sync: bool, **options: Any) -> None:
        own(requires_gradient_sync, **options)
        self.syncs = requires_gradient_sync

    @torch.compiler.disable
    def before_forward(self, *_: Any) -> None:
        self.queued = False
        if not self.has_run:
            self.has_run = True
            self.broadcast()
        # These catch a backward pass that goes around the model's output.
        for p in self.parameters():
            if p.requires_grad and self.queue not in (p._post_accumulate_grad_hooks or {}).values():
                p.register_post_accumulate_grad_hook(self.queue)

    @torch.compiler.disable
    def after_forward(self, model: nn.Module, args: Any, output: Any) -> None:
        backward.at_start(output, self.queue)

    @torch.utils.hooks.unserializable_hook
    def queue(self, _: Tensor | None = None) -> None:
        if self.syncs and not self.queued:
            self.queued = True
            backward.after_this(self.average)

    @torch.no_grad()
    def average(self) -> None:
        """An earlier average in `.grad` is the same on all ranks, so averaging it again leaves it."""
        self.queued = False
        if not (params := [p for p in self.parameters() if p.requires_grad]):
            return
        grads = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in params]
        used = [p.new_full((1,), p.grad is not None) for p in params]
        flat = torch.cat([*(grad.reshape(-1) for grad in grads), *used]).div_(dist.get_world_size())
        dist.all_reduce(flat)
        for p, part, anywhere in zip(
            params, flat.split([p.numel() for p in params] + [len(used)]), flat[-len(used) :], strict=False
        ):
            if p.grad is not None or anywhere:
                p.grad = torch.empty_like(p).copy_(part.view(p.shape))
