"""The Adam kernel for torch. It works in place. Its callers have checked types and shapes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fpmix_kernels.backends.entry import Work
from fpmix_kernels.gradient_check import GradientCheck
from fpmix_kernels.moments import Item
from fpmix_torch._backends import choice
from fpmix_torch._compat.tensors import foreach_add_


def step_(items: Sequence[Item[Tensor]], check: GradientCheck[Tensor], seed: int, backend: str | None = None) -> None:
    """Steps items that lie on one device, and counts the step, unless the check found an overflow."""
    device = items[0].weight.device
    check = GradientCheck(*(x.to(device) for x in check))
    seed_array = torch.full((), seed, dtype=torch.int32, device=device)
    choice.binding(backend, device, Work("adam")).adam_(items, check, seed_array)
    taken = (~check.found_inf).to(torch.int32)
    foreach_add_([item.steps_taken for item in items], [taken] * len(items))
