"""Keeps backward from holding on to whole weights, or to their casts."""

import math
from collections.abc import Callable, Collection
from typing import Any

import jax

from fpmix._policy.jaxprs import OTHER_PRODUCTS, PRODUCTS


def without_saved_weights(function: Callable[..., Any], sizes: Collection[int]) -> Callable[..., Any]:
    """`function`, whose backward gathers and casts weights of these sizes again, and keeps all else.

    A checkpoint's policy sees only shapes. An activation that happens to have such a size is computed again too.
    """

    def saveable(primitive: Any, *inputs: Any, **params: Any) -> bool:
        if primitive.name in PRODUCTS + OTHER_PRODUCTS or "matmul" in params.get("target_name", ""):
            return True
        # On the wire and in tiles, a weight is a little larger than itself.
        largest = max((math.prod(x.shape) for x in inputs), default=0)
        return "all_gather" not in primitive.name and not any(size <= largest <= 1.05 * size for size in sizes)

    return jax.checkpoint(function, policy=saveable) if sizes else function
