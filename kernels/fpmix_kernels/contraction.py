"""Expresses any contraction of an input with a weight as a batch of matrix products."""

import math
from collections.abc import Callable, Sequence
from typing import Any

Axes = Sequence[int]


def contract(
    xp: Any, multiply: Callable[[Any, Any, bool], Any], lhs: Any, rhs: Any, dimensions: Any, weight: int
) -> Any:
    """`jax.lax.dot_general(lhs, rhs, dimensions)`, where operand number `weight` is the weight.

    `multiply(x, w, flipped)` gets `x[M, K]` and `w[K, N]`, or `w[N, K]` if flipped. With batch axes,
    both have one more axis in front.
    """
    order = slice(None, None, 1 if weight else -1)
    (x, w), (x_summed, w_summed), (x_batch, w_batch) = (pair[order] for pair in ((lhs, rhs), *dimensions))
    # In the weight's own order, which spares it a copy.
    x_summed = [x_summed[i] for i in sorted(range(len(w_summed)), key=lambda i: w_summed[i])]
    w_summed = sorted(w_summed)
    x_free, w_free = _others(x, x_summed, x_batch), _others(w, w_summed, w_batch)
    flipped = bool(w_summed and w_free) and w_summed[0] > w_free[-1]

    w_groups = (w_free, w_summed) if flipped else (w_summed, w_free)
    y = multiply(_grouped(xp, x, x_batch, x_free, x_summed), _grouped(xp, w, w_batch, *w_groups), flipped)
    free = [x.shape[i] for i in x_free], [w.shape[i] for i in w_free]
    first, second = free[order]
    return (y if weight else y.mT).reshape([*(x.shape[i] for i in x_batch), *first, *second])


def _others(x: Any, summed: Axes, batch: Axes) -> list[int]:
    return [axis for axis in range(x.ndim) if axis not in summed and axis not in batch]


def _grouped(xp: Any, x: Any, batch: Axes, rows: Axes, columns: Axes) -> Any:
    groups = (batch, rows, columns) if batch else (rows, columns)
    shape = [math.prod([x.shape[axis] for axis in group]) for group in groups]
    return xp.permute_dims(x, (*batch, *rows, *columns)).reshape(shape)
