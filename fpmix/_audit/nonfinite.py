"""Finds where a step first goes non-finite, by running it one operation at a time."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util

from fpmix import _trees
from fpmix._policy import jaxprs
from fpmix_core.audit.blame import FINITE, INFINITE, NAN, Blame


class _Settled(Exception):
    pass


def given(params: Any, inputs: Any) -> str | None:
    """An input may hold infinities, as a mask does."""
    for name, tree, allowed in (("params", params, FINITE), ("inputs", inputs, INFINITE)):
        for keys, x in jax.tree.leaves_with_path(tree):
            if _badness([x]) > allowed:
                return f"{name}{jax.tree_util.keystr(keys)} is given with such a value"
    return None


def first(step: Callable[..., Any], arrays: Sequence[Any]) -> str:
    """Of `step(differentiate, *arrays)`. Forward goes alone first, since JAX mixes derivatives into it."""
    blame = Blame()

    def note(side: str, eqn: core.JaxprEqn, badness: int, dtype: str) -> None:
        line = source_info_util.summarize(eqn.source_info)
        blame.note(eqn.primitive.name, badness, dtype, f"{side}, at {line}" if line else side)
        if blame.is_settled:
            raise _Settled

    with contextlib.suppress(_Settled):
        for side, differentiate in (("forward", False), ("backward", True)):
            _run(functools.partial(note, side), jax.make_jaxpr(functools.partial(step, differentiate))(*arrays), arrays)
    return str(blame)


def _badness(values: Sequence[Any]) -> int:
    floats = [np.asarray(x) for x in values if _trees.is_float(x) or isinstance(x, float)]
    return max(
        (NAN if np.isnan(x).any() else INFINITE if np.isinf(x).any() else FINITE for x in floats), default=FINITE
    )


def _run(note: Callable[..., None], closed: Any, arrays: Sequence[Any]) -> list[Any]:
    jaxpr, values = jaxprs.opened(closed), jaxprs.Values(closed, arrays)
    for eqn in jaxpr.eqns:
        operands = values.read(eqn.invars)
        results = jaxprs.bind(eqn, eqn.params, *operands)
        badness = _badness(results)
        if badness and eqn.primitive.name != "shard_map" and jaxprs.bodies(eqn):
            _enter(note, eqn, operands)
        elif badness > _badness(operands):
            note(eqn, badness, results[0].dtype.name)
        values.update(zip(eqn.outvars, results, strict=True))
    return values.read(jaxpr.outvars)


def _enter(note: Callable[..., None], eqn: core.JaxprEqn, operands: list[Any]) -> None:
    name, params, bodies = eqn.primitive.name, eqn.params, [body for body, _ in jaxprs.bodies(eqn) or ()]
    if name == "cond":
        _run(note, bodies[int(operands[0])], operands[1:])
    elif name == "scan":
        fixed, carried = jaxprs.scan_counts(eqn)
        carry = operands[fixed : fixed + carried]
        for i in range(params["length"])[:: -1 if params["reverse"] else 1]:
            rows = [jnp.asarray(x)[i] for x in operands[fixed + carried :]]
            carry = _run(note, bodies[0], [*operands[:fixed], *carry, *rows])[:carried]
    elif name == "while":
        for_test, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = operands[fixed:]
        while _run(note, bodies[0], [*operands[:for_test], *carry])[0]:
            carry = _run(note, bodies[1], [*operands[for_test:fixed], *carry])
    else:
        _run(note, bodies[0], operands)
