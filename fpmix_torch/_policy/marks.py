"""Marks parameters, and tensors made of them, with their origin.

A mark is an attribute of the tensor, so it lasts exactly as long as the tensor does, and is still
there when activation checkpointing runs part of the model again.

torch.compile compiles anew for each value that it reads. So it reads a second mark, in which all parameters that one
rule governs have the same name, and blocks that differ only in their names share their code.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fpmix_core.policy.weights import CONSTANT, Kind, Origin, is_thin, of_result
from fpmix_torch._compat import traced_tensors
from fpmix_torch._compat.modules import own_modules, own_parameters
from fpmix_torch._policy.functions import tensors_in

MARK, _COMPILED_MARK = "_fpmix_origin", "_fpmix_compiled_origin"

_NEVER_MARKED = frozenset({int, float, bool, slice, type(None), type(...), torch.dtype})

# An `Origin` as a plain tuple, so that a saved parameter still loads with `weights_only=True`.
Mark = tuple[Any, ...]
_SIZE = Origin._fields.index("size")
# The ordinary one, and that for compiled code.
Marks = tuple[Mark, Mark]


def _attribute() -> str:
    return _COMPILED_MARK if torch.compiler.is_dynamo_compiling() else MARK


def mark_of(x: Tensor, attribute: str = MARK) -> Mark | None:
    if torch.compiler.is_dynamo_compiling():
        return getattr(traced_tensors.holder_of(x, attribute), attribute, None)
    if (mark := getattr(x, attribute, None)) is not None:
        return mark
    # `vmap` and `grad` wrap their arguments. Only the mark is read from what is inside, which is safe.
    inside = torch.func.debug_unwrap(x, recurse=False)
    return None if inside is x else mark_of(inside, attribute)


def own_mark(x: Tensor) -> Mark | None:
    """For eager code outside `torch.func`."""
    return getattr(x, MARK, None)


def origin(x: Tensor, attribute: str | None = None) -> Origin | None:
    mark = mark_of(x, attribute or _attribute())
    return None if mark is None else Origin(*mark)


def any_among(values: Iterable[Any]) -> bool:
    """Whether one of these, or of the lists among them, has a mark of its own. This runs for every operation."""
    for value in values:
        kind = type(value)
        if kind is Tensor:
            if hasattr(value, MARK):
                return True
        elif kind not in _NEVER_MARKED and (
            any_among(value) if issubclass(kind, (list, tuple)) else hasattr(value, MARK)
        ):
            return True
    return False


def of_parameter(parameter: Tensor, names: tuple[str, ...]) -> Origin:
    return Origin(names, parameter.numel(), True, None, is_thin(parameter.shape))


def mark_parameter(parameter: Tensor, marks: Marks, is_lasting: bool) -> None:
    """Compiled code may not renew its marks, so a policy that will not last leaves them alone."""
    _set(parameter, MARK, marks[0])
    if is_lasting:
        _set(parameter, _COMPILED_MARK, marks[1])


def mark_for_compiled_code(parameter: Tensor, example: str) -> None:
    _set(parameter, _COMPILED_MARK, tuple(of_parameter(parameter, (example,))))


def _set(x: Tensor, attribute: str, mark: Mark | None) -> None:
    # Compiled code may not write to a tensor from outside a checkpoint.
    if (mark_of(x, attribute) if mark is None else getattr(x, attribute, None)) != mark:
        if torch.compiler.is_dynamo_compiling():
            traced_tensors.allow_attributes(x)
        setattr(x, attribute, mark)


def has_unmarked(module: nn.Module) -> bool:
    """Whether a hook has just made or swapped the module's own parameters, as lazy modules and FSDP2 do."""
    for parameter in own_parameters(module).values():
        if parameter is not None and mark_of(parameter, _attribute()) is None:
            return True
    return False


def has_unmarked_within(module: nn.Module) -> bool:
    """Its submodules' parameters too. One that has been resized in place counts as new."""
    for part in own_modules(module).values():
        if part is not None and has_unmarked_within(part):
            return True
    for parameter in own_parameters(module).values():
        if parameter is not None:
            mark = mark_of(parameter, _attribute())
            if mark is None or mark[_SIZE] != parameter.numel():
                return True
    return False


def mark_result(kind: Kind, operands: Sequence[Tensor], result: object) -> None:
    origins = _origins(operands, _attribute())
    if origins is None:
        return
    for tensor in tensors_in([result]):
        if isinstance(tensor, nn.Parameter):
            continue
        made = compiled = of_result(kind, origins, tensor.shape)
        if made is not None and not torch.compiler.is_dynamo_compiling():
            compiled = of_result(kind, _origins(operands, _COMPILED_MARK) or origins, tensor.shape)
        # With no origin, this takes the marks from a weight that data was added to in place.
        _set(tensor, MARK, None if made is None else tuple(made))
        _set(tensor, _COMPILED_MARK, None if compiled is None else tuple(compiled))


def _origins(operands: Sequence[Tensor], attribute: str) -> list[Origin | None] | None:
    """`None` if all are data."""
    origins = [origin(x, attribute) for x in operands]
    if not any(origins):
        return None
    return [CONSTANT if o is None and x.ndim == 0 else o for o, x in zip(origins, operands, strict=True)]
