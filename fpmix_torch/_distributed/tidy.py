"""Keeps FSDP2's gathered copies from being taken for the parameters, or from going stale."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn


class Tidy:
    """`groups` are FSDP2's modules, the root first, each of which prefetches the next."""

    def __init__(self, groups: Sequence[Any]) -> None:
        self.groups, self.shards = groups, list(groups[0].parameters())
        self.ran: set[nn.Module] = set()
        for group, following in itertools.pairwise(groups):
            group.set_modules_to_forward_prefetch([following])
        for group in groups:
            group.register_forward_pre_hook(self.note)
        groups[0].register_forward_hook(self.after_forward)
        vars(groups[0])["zero_grad"] = functools.partial(self.zero_grad, groups[0].zero_grad)

    @torch.compiler.disable
    def note(self, group: nn.Module, _: Any) -> None:
        self.ran.add(group)

    @torch.compiler.disable
    def after_forward(self, *_: Any) -> None:
        for group, following in itertools.pairwise(self.groups):
            if group in self.ran and following not in self.ran:
                # It was prefetched and then skipped. A later forward would use that copy, however old.
                following.unshard()
                following.reshard()
        self.ran.clear()
        if not torch.is_grad_enabled():
            for group in self.groups:
                group.reshard()

    def zero_grad(self, own: Any, set_to_none: bool = True) -> None:
        """Between forward and backward, the model's own would see only the gathered copies."""
        own(set_to_none)
        for shard in self.shards:
            if shard.grad is not None:
                shard.grad = None if set_to_none else shard.grad.zero_()
