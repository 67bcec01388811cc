"""Finds where a step first goes non-finite, by running it one operation at a time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util

from fpmix import _trees
from fpmix._policy import jaxprs


class _Found(Exception):
    pass


def given(params: Any, inputs: Any) -> str | None:
    """An input may hold infinities, as a mask does."""
    for name, tree, allowed in (("params", params, 0), ("inputs", inputs, 1)):
        for keys, x in jax.tree.leaves_with_path(tree):
            if _badness([x]) > allowed:
                return f"{name}{jax.tree_util.keystr(keys)} is given with such a value"
    return None


def first(step: Callable[..., Any], arrays: Sequence[Any]) -> str:
    """Of `step(differentiate, *arrays)`. Forward goes alone first, since JAX mixes derivatives into it."""
    for side, differentiate in (("forward", False), ("backward", True)):
        try:
            _run(jax.make_jaxpr(functools.partial(step, differentiate))(*arrays), arrays)
        except _Found as found:
            return f"{found.args[0]} in {side}, at {found.args[1]}"
    return "a constant or an infinite input brings it in"


def _badness(values: Sequence[Any]) -> int:
    """2 with a NaN, 1 with an infinity, else 0."""
    floats = [np.asarray(x) for x in values if _trees.is_float(x) or isinstance(x, float)]
    return max((2 if np.isnan(x).any() else int(np.isinf(x).any()) for x in floats), default=0)


def _run(closed: Any, arrays: Sequence[Any]) -> list[Any]:
    jaxpr, values = jaxprs.opened(closed), jaxprs.Values(closed, arrays)
    for eqn in jaxpr.eqns:
        operands = values.read(eqn.invars)
        results = jaxprs.bind(eqn, eqn.params, *operands)
        if (badness := _badness(results)) > _badness(operands):
            _enter(eqn, operands)
            # A body with no culprit has only passed on a constant of its own, such as a mask's.
            if eqn.primitive.name == "shard_map" or not jaxprs.bodies(eqn):
                event = f"{eqn.primitive.name} gives {'inf' if badness == 1 else 'NaN'}"
                raise _Found(event, source_info_util.summarize(eqn.source_info))
        elif badness and jaxprs.bodies(eqn):
            _enter(eqn, operands)
        values.update(zip(eqn.outvars, results, strict=True))
    return values.read(jaxpr.outvars)


def _enter(eqn: core.JaxprEqn, operands: list[Any]) -> None:
    name, params, bodies = eqn.primitive.name, eqn.params, [body for body, _ in jaxprs.bodies(eqn) or ()]
    if name == "cond":
        _run(bodies[int(operands[0])], operands[1:])
    elif name == "scan":
        fixed, carried = jaxprs.scan_counts(eqn)
        carry = operands[fixed : fixed + carried]
        for i in range(params["length"])[:: -1 if params["reverse"] else 1]:
            rows = [jnp.asarray(x)[i] for x in operands[fixed + carried :]]
            carry = _run(bodies[0], [*operands[:fixed], *carry, *rows])[:carried]
    elif name == "while":
        for_test, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = operands[fixed:]
        while _run(bodies[0], [*operands[:for_test], *carry])[0]:
            carry = _run(bodies[1], [*operands[for_test:fixed], *carry])
    elif bodies and name != "shard_map":
        _run(bodies[0], operands)
