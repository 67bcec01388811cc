"""Marks parameters, and tensors made of them, with their origin.

A mark is an attribute of the tensor, so it lasts exactly as long as the tensor does, and is still
there when activation checkpointing runs part of the model again.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from fpmix_core.policy.weights import CONSTANT, Kind, Origin, is_thin, of_result
from fpmix_torch._compat.modules import own_parameters
from fpmix_torch._policy.functions import tensors_in

_MARK = "_fpmix_origin"


def origin(x: Tensor) -> Origin | None:
    mark = getattr(x, _MARK, None)
    if mark is not None:
        return Origin(*mark)
    if torch.compiler.is_compiling():
        return None
    # `vmap` and `grad` wrap their arguments. Only the mark is read from what is inside, which is safe.
    inside = torch.func.debug_unwrap(x, recurse=False)
    return None if inside is x else origin(inside)


def of_parameter(parameter: Tensor, names: tuple[str, ...]) -> Origin:
    return Origin(names, parameter.numel(), True, None, is_thin(parameter.shape))


def _mark(x: Tensor, origin: Origin) -> None:
    # A plain tuple, so that a saved parameter still loads with `weights_only=True`.
    mark = tuple(origin)
    if getattr(x, _MARK, None) != mark:
        setattr(x, _MARK, mark)


def mark_parameters(module: nn.Module, prefix: str, aliases: Mapping[str, tuple[str, ...]]) -> None:
    """Finds the module's parameters by name: `deepcopy` and `functional_call` replace the tensors."""
    for name, parameter in module.named_parameters(prefix):
        if not isinstance(parameter, nn.UninitializedParameter):
            _mark(parameter, of_parameter(parameter, aliases.get(name, (name,))))


def has_unmarked(module: nn.Module) -> bool:
    """Whether a hook has just made or swapped the module's parameters, as lazy modules do."""
    return any(p is not None and origin(p) is None for p in own_parameters(module))


def mark_result(kind: Kind, operands: Sequence[Tensor], result: object) -> None:
    origins = [origin(x) for x in operands]
    if not any(origins):
        return
    origins = [CONSTANT if o is None and x.ndim == 0 else o for o, x in zip(origins, operands, strict=True)]
    for tensor in tensors_in([result]):
        if not isinstance(tensor, nn.Parameter):
            made = of_result(kind, origins, tensor.shape)
            if made is not None:
                _mark(tensor, made)
            elif origin(tensor) is not None:
                # Data was added to it in place.
                setattr(tensor, _MARK, None)
