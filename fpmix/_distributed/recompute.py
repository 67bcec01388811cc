"""Runs a model so that a whole weight, or a cast of one, lives only around the operation that uses it.

Left alone, XLA gathers every weight at the start, and keeps it until backward is done.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from fpmix._ops.matmul import Matmul
from fpmix._policy import jaxprs
from fpmix._policy.interpreter import Traced


@dataclasses.dataclass
class _Deferred:
    """A value made of weights alone: `make(parts)` computes it from the parts with these numbers."""

    numbers: frozenset[int]
    make: Callable[[Mapping[int, Any]], Any]


@dataclasses.dataclass
class _Data:
    value: Any


def run(function: Callable[..., Any], arrays: Sequence[Any], wholes: Mapping[int, Any], first_input: int) -> Any:
    """`function(*arrays)`, with `wholes[i](arrays[i])` in place of each array that has such a function.

    The arrays before `first_input` are parameters.
    """
    shapes = [jax.eval_shape(wholes[i], x) if i in wholes else x for i, x in enumerate(arrays)]
    traced = Traced(function, shapes)
    policy = functools.partial(_is_saveable, {shapes[i].size for i in wholes})

    def using(operation: Callable[..., Any], operands: list[Any]) -> list[Any]:
        data = {i: x.value for i, x in enumerate(operands) if isinstance(x, _Data)}

        def call(parts: Any, data: Any) -> Any:
            return operation(*(data[i] if i in data else _value(x, parts) for i, x in enumerate(operands)))

        if not (parts := {number: arrays[number] for number in sorted(_numbers(operands))}):
            return call(parts, data)
        # The barrier holds the gather back until the data is there. The checkpoint does so in backward.
        return jax.checkpoint(call, policy=policy)(*jax.lax.optimization_barrier((parts, data)))

    def evaluate(closed: Any, inputs: Sequence[Any]) -> list[Any]:
        jaxpr, values = jaxprs.opened(closed), jaxprs.Values(closed, inputs)
        for eqn in jaxpr.eqns:
            operands, operation = values.read(eqn.invars), functools.partial(jaxprs.bind, eqn, eqn.params)
            if eqn.primitive.name == "jit" and len(_numbers(operands)) > 1:
                results = evaluate(eqn.params["jaxpr"], operands)
            elif eqn.effects or any(isinstance(x, _Data) for x in operands):
                results = list(map(_Data, using(operation, operands)))
            elif numbers := _numbers(operands):
                results = [
                    _Deferred(numbers, functools.partial(_result, operation, operands, i))
                    for i in range(len(eqn.outvars))
                ]
            else:
                results = operation(*operands)
            values.update(zip(eqn.outvars, results, strict=True))
        return values.read(jaxpr.outvars)

    inputs = [
        _Deferred(frozenset([i]), functools.partial(_whole, wholes[i], i))
        if i in wholes
        else _Data(x)
        if i >= first_input
        else x
        for i, x in enumerate(arrays)
    ]
    return traced.with_results([using(lambda x: [x], [result])[0] for result in evaluate(traced.jaxpr, inputs)])


def _numbers(operands: Sequence[Any]) -> frozenset[int]:
    return frozenset().union(*(x.numbers for x in operands if isinstance(x, _Deferred)))


def _value(x: Any, parts: dict[Any, Any]) -> Any:
    """`parts` also remembers what has been made from them."""
    if not isinstance(x, _Deferred):
        return x
    if (key := ("made", id(x))) not in parts:
        parts[key] = x.make(parts)
    return parts[key]


def _whole(gather: Callable[[Any], Any], number: int, parts: Mapping[int, Any]) -> Any:
    return gather(parts[number])


def _result(operation: Callable[..., Any], operands: Sequence[Any], position: int, parts: Any) -> Any:
    return operation(*(_value(x, parts) for x in operands))[position]


def _is_saveable(sizes: set[int], primitive: Any, *inputs: Any, **params: Any) -> bool:
    """A checkpoint's policy sees only shapes. An activation that has a weight's size is computed again too."""
    if primitive.name in jaxprs.PRODUCTS + jaxprs.OTHER_PRODUCTS or isinstance(params.get("operation"), Matmul):
        return True
    # On the wire and in tiles, a weight is a little larger than itself.
    largest = max((math.prod(x.shape) for x in inputs), default=0)
    return "all_gather" not in primitive.name and not any(size <= largest <= 1.05 * size for size in sizes)
