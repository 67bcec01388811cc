"""Keeps the small parameters of a sharded model alike on all ranks. FSDP2 is told to leave them alone."""

import functools
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fpmix_torch._compat.tensors import post_accumulate_grad_hooks
from fpmix_torch._distributed import backward

if TYPE_CHECKING:
    from fpmix_torch._distributed.gathered import FsdpGroup


class ReplicatedParameters:
    """Gives them rank 0's values, and averages their gradients in float32 whenever FSDP2 reduces its own."""

    def __init__(self, model: "FsdpGroup", names: Collection[str]) -> None:
        self.model, self.names = model, frozenset(names)
        self.syncs = True
        """False while the user accumulates without reducing."""
        self.queued = False
        self.has_run = False

    def attach(self) -> None:
        model = self.model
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

    def set_requires_gradient_sync(
        self, own: Callable[..., None], requires_gradient_sync: bool, **options: object
    ) -> None:
        own(requires_gradient_sync, **options)
        self.syncs = requires_gradient_sync

    @torch.compiler.disable
    def before_forward(self, model: nn.Module, args: object) -> None:
        self.queued = False
        if not self.has_run:
            self.has_run = True
            self.broadcast()
        # These catch a backward pass that goes around the model's output.
        for p in self.parameters():
            if p.requires_grad and self.queue not in post_accumulate_grad_hooks(p):
                p.register_post_accumulate_grad_hook(self.queue)

    @torch.compiler.disable
    def after_forward(self, model: nn.Module, args: object, output: object) -> None:
        backward.at_start(output, self.queue)

    @torch.utils.hooks.unserializable_hook
    def queue(self, _: Tensor | None = None) -> None:
        if self.syncs and not self.queued:
            self.queued = True
            backward.at_end(self.average)

    @torch.no_grad()
    def average(self) -> None:
        """An earlier average in `.grad` is the same on all ranks, so averaging it again leaves it."""
        self.queued = False
        if not (params := [p for p in self.parameters() if p.requires_grad]):
            return
        grads = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in params]
        # A parameter that no rank used must keep `None`, or the optimizer would step it.
        used = [p.new_full((1,), p.grad is not None) for p in params]
        flat = torch.cat([*(grad.reshape(-1) for grad in grads), *used]).div_(dist.get_world_size())
        dist.all_reduce(flat)
        *means, used_anywhere = flat.split([p.numel() for p in params] + [len(used)])
        for p, mean, anywhere in zip(params, means, used_anywhere, strict=True):
            if p.grad is not None or anywhere:
                p.grad = torch.empty_like(p).copy_(mean.view(p.shape))
