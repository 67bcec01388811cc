"""Narrows a function that has its own derivative, and keeps that derivative.

The user's rule is reached by differentiating the original function, and is then narrowed too: under
`grad` it is the rule, not the function, that computes the result.
"""

from collections.abc import Callable
from typing import Any

import jax

from fpmix import _trees
from fpmix_core.policy.weights import Origins

Function = Callable[..., list[Any]]
# narrowed(function, origins, *arrays) runs a function under the policy.
Narrowed = Callable[..., Any]


def with_jvp(primal: Function, original: Function, narrowed: Narrowed, operands: Origins, apart: bool) -> Function:
    """If `apart`, the rule runs under another policy, and gives only the tangents."""

    def rule(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
        moving = [i for i, t in enumerate(tangents) if not _is_zero(t)]

        def push(*arrays: Any) -> Any:
            fixed, given = arrays[: len(primals)], arrays[len(primals) :]
            return jax.jvp(_only(original, fixed, moving), [fixed[i] for i in moving], list(given))

        # A weight's tangent stands where the weight would, and so takes its precision.
        inputs = operands + tuple(operands[i] for i in moving)
        results, pushed = narrowed(push, inputs, *primals, *(tangents[i] for i in moving))
        return function(*primals) if apart else results, pushed

    function = jax.custom_jvp(lambda *arrays: primal(*arrays))
    function.defjvp(rule, symbolic_zeros=True)
    return function


def with_vjp(primal: Function, original: Function, narrowed: Narrowed, operands: Origins, consts: int) -> Function:
    """The first `consts` operands are values that the function closes over."""

    def forward(*primals: Any) -> Any:
        # All of its own arguments, perturbed or not: where one trace is differentiated for different
        # ones, JAX remembers only the last structure of the residuals.
        moving = [i for i, p in enumerate(primals) if p.perturbed or (i >= consts and _trees.is_inexact(p.value))]

        def pull(*arrays: Any) -> Any:
            results, back = jax.vjp(_only(original, arrays, moving), *(arrays[i] for i in moving))
            sources = {id(array): origin for array, origin in zip(arrays, operands, strict=True)}
            saved = tuple(sources.get(id(leaf)) for leaf in jax.tree.leaves(back))
            return results, (back, _Static((moving, saved)))

        return narrowed(pull, operands, *(p.value for p in primals))

    def backward(residuals: Any, cotangents: list[Any]) -> tuple[Any, ...]:
        back, static = residuals
        moving, saved = static.value
        leaves, structure = jax.tree.flatten(back)
        cotangents = [jax.custom_derivatives.zero_from_primal(c) if _is_zero(c) else c for c in cotangents]
        grads = narrowed(lambda *arrays: jax.tree.unflatten(structure, arrays)(cotangents), saved, *leaves)
        by_position = dict(zip(moving, grads, strict=True))
        return tuple(by_position.get(i) for i in range(len(operands)))

    function = jax.custom_vjp(lambda *arrays: primal(*arrays))
    function.defvjp(forward, backward, symbolic_zeros=True)
    return function


@jax.tree_util.register_static
class _Static:
    def __init__(self, value: Any) -> None:
        self.value = value


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, jax.custom_derivatives.SymbolicZero)


def _only(function: Function, arrays: tuple[Any, ...], positions: list[int]) -> Function:
    """`function` of the arguments at `positions` alone. A rule may forbid differentiating the others."""

    def partial(*chosen: Any) -> list[Any]:
        replaced = dict(zip(positions, chosen, strict=True))
        return function(*(replaced.get(i, array) for i, array in enumerate(arrays)))

    return partial
