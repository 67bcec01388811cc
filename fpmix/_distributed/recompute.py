"""Runs a model so that a whole weight, or a cast of one, lives only around the operation that uses it.

Left alone, XLA gathers every weight at the start, and keeps it until backward is done.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence

import jax
from jax.extend import core

from fpmix._ops.matmul import Matmul
from fpmix._policy import jaxprs
from fpmix._policy.interpreter import Traced
from fpmix._trees import PyTree

Gather = Callable[[jax.Array], jax.Array]
_Operation = Callable[..., list[jax.Array]]


@dataclasses.dataclass
class _Weights:
    """What one operation needs of the weights."""

    parts: Mapping[int, jax.Array]
    """This device's parts of them, by their numbers."""
    made: dict[int, jax.Array] = dataclasses.field(default_factory=dict)
    """What has been computed from those, by the `id` of its `_Deferred`."""

    def value_of(self, x: "_Deferred | jax.Array") -> jax.Array:
        if not isinstance(x, _Deferred):
            return x
        if id(x) not in self.made:
            self.made[id(x)] = x.make(self)
        return self.made[id(x)]


@dataclasses.dataclass
class _Deferred:
    """A value made of weights alone, which is computed anew for each operation that joins it with data."""

    numbers: frozenset[int]
    """Of the weights that it is made of."""
    make: Callable[[_Weights], jax.Array]


@dataclasses.dataclass
class _Data:
    """A value that depends on the model's inputs."""

    value: jax.Array


# A bare array depends on neither the inputs nor a weight that is gathered.
_Value = _Deferred | _Data | jax.Array


def run(
    function: Callable[..., PyTree], arrays: Sequence[jax.Array], gathers: Mapping[int, Gather], first_input: int
) -> PyTree:
    """`function(*arrays)`, with `gathers[i](arrays[i])` in place of each array that has such a function.

    The arrays before `first_input` are parameters.
    """
    shapes = [jax.eval_shape(gathers[i], x) if i in gathers else x for i, x in enumerate(arrays)]
    traced = Traced(function, shapes)
    policy = functools.partial(_is_saveable, {shapes[i].size for i in gathers})

    def apply(operation: _Operation, operands: Sequence[_Value]) -> list[jax.Array]:
        """Runs the operation now, on weights that are gathered just for it."""
        data = {i: x.value for i, x in enumerate(operands) if isinstance(x, _Data)}
        parts = {number: arrays[number] for number in sorted(_numbers(operands))}

        def call(parts: dict[int, jax.Array], data: dict[int, jax.Array]) -> list[jax.Array]:
            weights = _Weights(parts)
            return operation(
                *(data[i] if isinstance(x, _Data) else weights.value_of(x) for i, x in enumerate(operands))
            )

        if not parts:
            return call(parts, data)
        # The barrier holds the gather back until the data is there. The checkpoint does so in backward.
        return jax.checkpoint(call, policy=policy)(*jax.lax.optimization_barrier((parts, data)))

    def evaluate(closed: core.ClosedJaxpr, inputs: Sequence[_Value]) -> Sequence[_Value]:
        jaxpr, values = jaxprs.opened(closed), jaxprs.Values(closed, inputs)
        for eqn in jaxpr.eqns:
            operands, operation = values.read(eqn.invars), functools.partial(jaxprs.bind, eqn, eqn.params)
            if eqn.primitive.name == "jit" and len(_numbers(operands)) > 1:
                results = evaluate(eqn.params["jaxpr"], operands)
            elif eqn.effects or any(isinstance(x, _Data) for x in operands):
                results = [_Data(result) for result in apply(operation, operands)]
            elif numbers := _numbers(operands):
                results = [
                    _Deferred(numbers, functools.partial(_result, operation, operands, i))
                    for i in range(len(eqn.outvars))
                ]
            else:
                results = operation(*operands)
            values.update(zip(eqn.outvars, results, strict=True))
        return values.read(jaxpr.outvars)

    inputs: list[_Value] = []
    for i, x in enumerate(arrays):
        if i in gathers:
            inputs.append(_Deferred(frozenset([i]), functools.partial(_whole, gathers[i], i)))
        elif i >= first_input:
            inputs.append(_Data(x))
        else:
            inputs.append(x)
    # A result may itself be deferred, as when a model returns one of its weights.
    results = [apply(lambda x: [x], [result])[0] for result in evaluate(traced.jaxpr, inputs)]
    return traced.with_results(results)


def _numbers(operands: Sequence[_Value]) -> frozenset[int]:
    return frozenset().union(*(x.numbers for x in operands if isinstance(x, _Deferred)))


def _whole(gather: Gather, number: int, weights: _Weights) -> jax.Array:
    return gather(weights.parts[number])


def _result(
    operation: _Operation, operands: Sequence[_Deferred | jax.Array], position: int, weights: _Weights
) -> jax.Array:
    return operation(*map(weights.value_of, operands))[position]


def _is_saveable(sizes: set[int], primitive: core.Primitive, *inputs: jax.core.ShapedArray, **params: object) -> bool:
    """A checkpoint's policy sees only shapes. An activation that has a weight's size is computed again too."""
    if primitive.name in jaxprs.PRODUCTS + jaxprs.OTHER_PRODUCTS or isinstance(params.get("operation"), Matmul):
        return True
    # On the wire and in tiles, a weight is a little larger than itself.
    largest = max((math.prod(x.shape) for x in inputs), default=0)
    return "all_gather" not in primitive.name and not any(size <= largest <= 1.05 * size for size in sizes)
