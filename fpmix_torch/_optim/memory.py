"""`memory_report` for torch."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fpmix_core.optim.memory import MemoryReport
from fpmix_torch._ops.shards import local
from fpmix_torch._scaling import gradients
from fpmix_torch._scaling.ledger import parameters


def memory_report(model: nn.Module, optimizer: torch.optim.Optimizer) -> MemoryReport:
    """The bytes of the weights, the gradients and the optimizer's state that exist now, counted from storages.

    Call it between backward and `step`, after a first step, to see all three. Masters count as state. Of a
    sharded model, it counts this rank's part.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}. Pass (model, optimizer).")
    weights, stepped, seen = list(model.parameters()), parameters(optimizer), set()

    def size(tree: Any) -> int:
        total = 0
        for x in map(local, tree_leaves(tree)):
            for part in () if not isinstance(x, Tensor) else (x._indices(), x._values()) if x.is_sparse else (x,):
                storage = part.untyped_storage()
                total += storage.nbytes() * (storage._cdata not in seen)
                seen.add(storage._cdata)
        return total

    trees = weights, gradients.of(weights + stepped), (stepped, list(optimizer.state.values()))
    return MemoryReport(sum(local(weight).numel() for weight in weights), *map(size, trees))
