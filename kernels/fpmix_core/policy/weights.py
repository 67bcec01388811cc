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
    is_half: bool = False
    """Whether all its parameters are known to be stored in 16 bits."""


CONSTANT = Origin((), 0, True)

Origins = tuple[Origin | None, ...]


class Kind(enum.Enum):
    PRODUCT = enum.auto()
    INDEXING = enum.auto()
    MASKING = enum.auto()
    OTHER = enum.auto()


def of_result(kind: Kind, operands: Sequence[Origin | None], shape: Sequence[int]) -> Origin | None:
    """The origin of an operation's result, which has `shape`."""
    weights = sorted([x for x in operands if x is not None and x.names], key=lambda x: -x.size)
    has_data = any(x is None for x in operands)
    if not weights:
        return None if has_data else CONSTANT
    names = tuple(dict.fromkeys([name for weight in weights for name in weight.names]))
    size, pure = weights[0].size, all(weight.pure for weight in weights)
    is_half = all(weight.is_half for weight in weights)
    if kind is Kind.PRODUCT:
        # The product of two weights, as in LoRA, may be used as a weight in turn.
        return Origin(names, size, True, is_half) if len(weights) > 1 and pure and not has_data else None
    if not has_data:
        return Origin(names, size, pure, is_half)
    if kind is Kind.INDEXING and operands[0] is not None:
        return Origin(names, size, False, is_half)
    # A weight times a mask has the weight's size. An activation times a gain has not.
    if kind is Kind.MASKING and pure and len(shape) > 1 and math.prod(shape) <= size:
        return Origin(names, size, False, is_half)
    return None


def builds_a_weight(operands: Sequence[Origin | None]) -> bool:
    """Whether a product is of parameters alone, as in LoRA's A·B or a spectral norm."""
    return all(x is not None and x.pure and x.names for x in operands)


def weight_of(operands: Sequence[Origin | None]) -> tuple[int | None, tuple[str, ...]]:
    """Which of a product's operands is its weight, and the names that rules are matched against."""
    weights = [(x.pure, x.size if x.pure else 0, i, x.names) for i, x in enumerate(operands) if x and x.names]
    if not weights:
        return None, ()
    (_, _, position, names), *others = sorted(weights, reverse=True)
    return position, names + tuple(name for pure, _, _, more in others if pure for name in more)


SUMS_NOTHING = "it sums over nothing, so it is an elementwise product"


def sums_nothing(summed_sizes: Sequence[int], has_weight: bool) -> bool:
    """Position tables are often written as such an einsum or matmul, and narrowing would ruin them."""
    return not summed_sizes or (not has_weight and math.prod(summed_sizes) == 1)
