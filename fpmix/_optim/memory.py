"""`memory_report` for JAX."""

import math
from typing import Any

import jax

from fpmix import _trees
from fpmix_core.optim.memory import MemoryReport


def memory_report(params: Any, opt_state: Any) -> MemoryReport:
    """The bytes of the weights, their gradients and the optimizer's state, on one device.

    A gradient has its weight's type, and is alive only during a step.
    """
    weights = [x for x in jax.tree.leaves(params) if hasattr(x, "dtype")]
    trained = list(filter(_trees.is_float, weights))
    state = [x for x in jax.tree.leaves(opt_state) if hasattr(x, "dtype")]
    sizes = (sum(_held(x) * x.dtype.itemsize for x in arrays) for arrays in (weights, trained, state))
    return MemoryReport(sum(map(_held, trained)), *sizes)


def _held(x: Any) -> int:
    sharding = getattr(x, "sharding", None)
    return math.prod(x.shape if sharding is None else sharding.shard_shape(x.shape))
