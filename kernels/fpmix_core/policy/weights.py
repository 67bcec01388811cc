"""Decides which values still count as weights, and which operand of a product is its weight.

Each front end follows values through the model and asks here, so that a rule means the same in both.
"""

import enum
import math
from collections.abc import Sequence
from typing import NamedTuple


class Origin(NamedTuple):
    """A value made of parameters. With no names it is a constant; an activation has `None` instead."""

    names: tuple[str, ...]
    size: int
    """The element count of its largest parameter, whose names come first."""
    pure: bool
    """False if data had a hand in it, as in a masked weight or an expert picked by index."""
    stored_in: str | None = None
    """The dtype that all its parameters are stored in, where a front end has widened them and needs to know."""
    is_thin: bool = False
    """Whether one of its parameters is thin, as `is_thin` defines it."""


CONSTANT = Origin((), 0, True)

Origins = tuple[Origin | None, ...]


def is_thin(shape: Sequence[int]) -> bool:
    """Whether a parameter of this shape could be the matrix of a layer with one input feature."""
    return len(shape) > 1 and 1 in shape


class Kind(enum.Enum):
    """How an operation hands a weight on to its result, if data takes part."""

    PRODUCT = enum.auto()
    INDEXING = enum.auto()
    """Picks entries of its first operand."""
    MASKING = enum.auto()
    """Multiplies, divides or selects, value by value."""
    OTHER = enum.auto()


def of_result(kind: Kind, operands: Sequence[Origin | None], shape: Sequence[int]) -> Origin | None:
    """The origin of an operation's result, which has `shape`."""
    weights = [x for x in operands if x is not None and x.names]
    has_data = any(x is None for x in operands)
    if not weights:
        return None if has_data else CONSTANT
    if kind is Kind.PRODUCT:
        # The product of two weights, as in LoRA, may be used as a weight in turn.
        is_a_weight = len(weights) > 1 and not has_data and all(weight.pure for weight in weights)
        return _merged(weights) if is_a_weight else None
    if not has_data:
        return _merged(weights)
    if kind is Kind.OTHER:
        return None
    merged = _merged(weights)
    if kind is Kind.INDEXING:
        is_a_weight = operands[0] is not None
    else:
        # A weight times a mask has the weight's size. An activation times a gain has not.
        is_a_weight = merged.pure and len(shape) > 1 and math.prod(shape) <= merged.size
    return Origin(merged.names, merged.size, False, merged.stored_in, merged.is_thin) if is_a_weight else None


def _merged(weights: Sequence[Origin]) -> Origin:
    if len(weights) == 1:
        return weights[0]
    largest_first = sorted(weights, key=lambda weight: -weight.size)
    stored_in = weights[0].stored_in
    return Origin(
        names=tuple(dict.fromkeys([name for weight in largest_first for name in weight.names])),
        size=largest_first[0].size,
        pure=all(weight.pure for weight in weights),
        stored_in=stored_in if all(weight.stored_in == stored_in for weight in weights) else None,
        is_thin=any(weight.is_thin for weight in weights),
    )


def builds_a_weight(operands: Sequence[Origin | None]) -> bool:
    """Whether a product is of parameters alone, as in LoRA's A·B or a spectral norm."""
    return all(x is not None and x.pure and x.names for x in operands)


def weight_of(operands: Sequence[Origin | None]) -> tuple[int | None, tuple[str, ...]]:
    """Which of a product's operands is its weight, and the names that rules are matched against.

    It is the largest pure one, with the names of all the pure ones. Among equals the last wins.
    """
    if not any(operands):
        return None, ()
    weights = [(position, x) for position, x in enumerate(operands) if x is not None and x.names]
    if not weights:
        return None, ()
    pure = [(x.size, position, x.names) for position, x in weights if x.pure]
    if len(weights) == 1 or not pure:
        position, last = weights[-1]
        return position, last.names
    pure = sorted(pure, reverse=True)
    _, position, _ = pure[0]
    return position, tuple([name for _, _, names in pure for name in names])
