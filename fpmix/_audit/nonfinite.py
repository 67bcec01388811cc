"""Finds where a step first goes non-finite, by running it one operation at a time."""

import contextlib
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util

from fpmix import _trees
from fpmix._policy import jaxprs
from fpmix._trees import PyTree
from fpmix_core.audit.blame import Blame, Finiteness

# Is told of an equation whose results are worse than its operands, and of their dtype.
Note = Callable[[core.JaxprEqn, Finiteness, str], None]


class _Settled(Exception):
    """Ends the search."""


def given(params: PyTree, inputs: PyTree) -> str | None:
    """An input may hold infinities, as a mask does."""
    for name, tree, allowed in (("params", params, Finiteness.FINITE), ("inputs", inputs, Finiteness.INFINITE)):
        for keys, x in jax.tree.leaves_with_path(tree):
            if _worst_in([x]) > allowed:
                return f"{name}{jax.tree_util.keystr(keys)} is given with such a value"
    return None


def first(step: Callable[..., object], arrays: Sequence[jax.Array]) -> str:
    """Of `step(differentiate, *arrays)`. Forward goes alone first, since JAX mixes derivatives into it."""
    blame = Blame()

    def note(side: str, eqn: core.JaxprEqn, worst: Finiteness, dtype: str) -> None:
        line = source_info_util.summarize(eqn.source_info)
        blame.note(eqn.primitive.name, worst, dtype, f"{side}, at {line}" if line else side)
        if blame.is_settled:
            raise _Settled

    with contextlib.suppress(_Settled):
        for side, differentiate in (("forward", False), ("backward", True)):
            jaxpr = jax.make_jaxpr(functools.partial(step, differentiate))(*arrays)
            _run(functools.partial(note, side), jaxpr, arrays)
    return str(blame)


def _worst_in(values: Sequence[object]) -> Finiteness:
    floats = [np.asarray(x) for x in values if _trees.is_float(x) or isinstance(x, float)]
    return Finiteness.of(has_nan=any(np.isnan(x).any() for x in floats), has_inf=any(np.isinf(x).any() for x in floats))


def _run(note: Note, closed: jaxprs.AnyJaxpr, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    jaxpr, values = jaxprs.opened(closed), jaxprs.Values(closed, arrays)
    for eqn in jaxpr.eqns:
        operands = values.read(eqn.invars)
        results = jaxprs.bind(eqn, eqn.params, *operands)
        worst = _worst_in(results)
        if worst > Finiteness.FINITE and eqn.primitive.name != "shard_map" and jaxprs.bodies(eqn):
            _enter(note, eqn, operands)
        elif worst > _worst_in(operands):
            note(eqn, worst, results[0].dtype.name)
        values.update(zip(eqn.outvars, results, strict=True))
    return values.read(jaxpr.outvars)


def _enter(note: Note, eqn: core.JaxprEqn, operands: list[jax.Array]) -> None:
    name, params, bodies = eqn.primitive.name, eqn.params, [body for body, _ in jaxprs.bodies(eqn) or ()]
    if name == "cond":
        _run(note, bodies[int(operands[0])], operands[1:])
    elif name == "scan":
        fixed, carried = jaxprs.scan_counts(eqn)
        carry = operands[fixed : fixed + carried]
        steps = range(params["length"])
        for i in reversed(steps) if params["reverse"] else steps:
            rows = [jnp.asarray(x)[i] for x in operands[fixed + carried :]]
            carry = _run(note, bodies[0], [*operands[:fixed], *carry, *rows])[:carried]
    elif name == "while":
        for_test, fixed = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = operands[fixed:]
        while _run(note, bodies[0], [*operands[:for_test], *carry])[0]:
            carry = _run(note, bodies[1], [*operands[for_test:fixed], *carry])
    else:
        _run(note, bodies[0], operands)
