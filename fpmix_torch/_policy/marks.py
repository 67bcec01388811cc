"""Marks parameters, and tensors made of them, with their origin.

A mark is an attribute of the tensor, so it lasts exactly as long as the tensor does, and is still
there when activation checkpointing runs part of the model again.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fpmix_core.policy.weights import CONSTANT, Kind, Origin, of_result
from fpmix_torch._policy.functions import tensors_in


def origin(x: Tensor) -> Origin | None:
    mark = getattr(x, "_fpmix_origin", None)
    if mark is None and not torch.compiler.is_compiling() and torch._C._functorch.is_functorch_wrapped_tensor(x):
        return origin(torch._C._functorch.get_unwrapped(x))
    return None if mark is None else Origin(*mark)


def _mark(x: Any, origin: tuple[Any, ...]) -> None:
    # A plain tuple, so that a saved parameter still loads with `weights_only=True`.
    if getattr(x, "_fpmix_origin", None) != tuple(origin):
        x._fpmix_origin = tuple(origin)


def mark_parameters(module: nn.Module, prefix: str, aliases: Mapping[str, tuple[str, ...]]) -> None:
    """Finds the module's parameters by name: `deepcopy` and `functional_call` replace the tensors."""
    for name, parameter in module.named_parameters(prefix):
        if not isinstance(parameter, nn.UninitializedParameter):
            _mark(parameter, (aliases.get(name, (name,)), parameter.numel(), True))


def has_unmarked(module: nn.Module) -> bool:
    """Whether a hook has just made or swapped the module's parameters, as lazy modules do."""
    return any(p is not None and origin(p) is None for p in module._parameters.values())


def mark_result(kind: Kind, operands: Sequence[Tensor], result: Any) -> None:
    origins = [origin(x) for x in operands]
    if all(x is None for x in origins):
        return
    origins = [CONSTANT if o is None and x.ndim == 0 else o for o, x in zip(origins, operands, strict=True)]
    for tensor in tensors_in([result]):
        if not isinstance(tensor, nn.Parameter):
            made = of_result(kind, origins, tensor.shape)
            if made is not None:
                _mark(tensor, made)
            elif origin(tensor) is not None:
                # Data was added to it in place.
                tensor._fpmix_origin = None  # type: ignore[attr-defined]
