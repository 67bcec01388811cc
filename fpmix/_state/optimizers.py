"""The states by which one layer recognises another's transform. A chain is opaque, but its state is a plain tree."""

import abc
from typing import NamedTuple

from fpmix import _trees
from fpmix._trees import PyTree
from fpmix_kernels.pickling import pickled_as


class FusedState(abc.ABC):  # noqa: B024
    """The state of any fused optimizer. Each is a `NamedTuple`, which can have no base, and so registers here.

    Such an optimizer rounds 16-bit weights stochastically, skips a non-finite step by itself, and fetches state that is
    on the host one parameter at a time.
    """


@pickled_as("fpmix._MasterState")
class MasterState(NamedTuple):
    """The state of `with_policy`. A master is `None` where the weight serves as its own."""

    masters: PyTree
    inner_state: PyTree


@pickled_as("fpmix._ReductionState")
class ReductionState(NamedTuple):
    """The state of `reduce_gradients`, which is empty."""


def keeps_small_updates(opt_state: PyTree) -> bool:
    """Whether this state's optimizer can train 16-bit weights, to which a plain addition would add nothing."""
    return bool(_trees.find(opt_state, (FusedState, MasterState)))
