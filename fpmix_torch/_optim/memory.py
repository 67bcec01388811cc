"""`memory_report` for torch."""

import torch
from torch import Tensor, UntypedStorage, nn

from fpmix_core.optim.memory import MemoryReport
from fpmix_torch._compat.pytree import tree_leaves
from fpmix_torch._compat.tensors import sparse_parts
from fpmix_torch._ops.shards import local
from fpmix_torch._state import gradients
from fpmix_torch._state.optimizers import parameters


def memory_report(model: nn.Module, optimizer: torch.optim.Optimizer) -> MemoryReport:
    """The bytes of the weights, the gradients and the optimizer's state that exist now, counted from storages.

    Call it between backward and `step`, after a first step, to see all three. Masters count as state. Of a
    sharded model, it counts this rank's part.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}. Pass (model, optimizer).")
    weights: list[Tensor] = list(model.parameters())
    stepped = parameters(optimizer)
    # A storage counts once, under the first of these that holds it.
    of_weights = _storages(weights)
    of_gradients = _storages(gradients.of(weights + stepped)) - of_weights
    of_state = _storages([stepped, list(optimizer.state.values())]) - of_weights - of_gradients
    return MemoryReport(
        parameters=sum(local(weight).numel() for weight in weights),
        weights=_bytes(of_weights),
        gradients=_bytes(of_gradients),
        state=_bytes(of_state),
    )


def _storages(tree: object) -> set[UntypedStorage]:
    storages: set[UntypedStorage] = set()
    for leaf in tree_leaves(tree):
        if isinstance(leaf, Tensor):
            tensor = local(leaf)
            parts = sparse_parts(tensor) if tensor.is_sparse else (tensor,)
            storages.update(part.untyped_storage() for part in parts)
    return storages


def _bytes(storages: set[UntypedStorage]) -> int:
    return sum(storage.nbytes() for storage in storages)
