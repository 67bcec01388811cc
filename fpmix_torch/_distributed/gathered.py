"""Keeps FSDP2's gathered copies from being taken for the parameters, or from going stale."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import nn

if TYPE_CHECKING:
    from torch.distributed.fsdp import FSDPModule

    class FsdpGroup(FSDPModule, nn.Module):
        """What `fully_shard` makes of a module."""


class Prefetcher:
    """Has each group gather the next one's weights while it runs, and frees the copies that no backward will.

    `groups` come in the order in which they run, the root first.
    """

    def __init__(self, groups: Sequence["FsdpGroup"]) -> None:
        self.groups = groups
        self.have_run: set[nn.Module] = set()

    def attach(self) -> None:
        for group, following in itertools.pairwise(self.groups):
            group.set_modules_to_forward_prefetch([following])
        for group in self.groups:
            group.register_forward_pre_hook(self.before_group)
        self.groups[0].register_forward_hook(self.after_model)

    @torch.compiler.disable
    def before_group(self, group: nn.Module, args: object) -> None:
        self.have_run.add(group)

    @torch.compiler.disable
    def after_model(self, model: nn.Module, args: object, output: object) -> None:
        for group, following in itertools.pairwise(self.groups):
            if group in self.have_run and following not in self.have_run:
                # It was prefetched and then skipped. A later forward would use that copy, however old.
                following.unshard()
                following.reshard()
        self.have_run.clear()
        if not torch.is_grad_enabled():
            for group in self.groups:
                group.reshard()


def let_zero_grad_reach_shards(model: nn.Module) -> None:
    """Between forward and backward, the model's own `zero_grad` would see only the gathered copies."""
    vars(model)["zero_grad"] = functools.partial(_zero_grad, model.zero_grad, list(model.parameters()))


def _zero_grad(own: Callable[[bool], None], shards: list[nn.Parameter], set_to_none: bool = True) -> None:
    own(set_to_none)
    for shard in shards:
        if shard.grad is not None:
            shard.grad = None if set_to_none else shard.grad.zero_()
