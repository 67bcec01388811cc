"""What fpmix knows of JAX's higher-order primitives: where their bodies are, and what feeds them."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

from jax.extend import core

PRODUCTS = ("dot_general", "conv_general_dilated")
# Products that fpmix does not narrow, but must report.
OTHER_PRODUCTS = ("ragged_dot_general", "scaled_dot", "dot_product_attention_fwd_wrapper")

# Primitives that run one body once on their own operands, with the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "shard_map": "jaxpr",
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


def opened(jaxpr: Any) -> core.Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


class Values(dict[core.Var, Any]):
    """The variables of a jaxpr that is being run."""

    def __init__(self, closed: Any, inputs: Sequence[Any]) -> None:
        jaxpr = opened(closed)
        super().__init__(zip([*jaxpr.constvars, *jaxpr.invars], [*getattr(closed, "consts", ()), *inputs], strict=True))

    def read(self, atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, core.Literal) else self[atom] for atom in atoms]


def bodies(eqn: core.JaxprEqn) -> list[tuple[Any, list[int | None]]] | None:
    """Each body of a known primitive, with the operand that each of its inputs keeps reading.

    A loop's carry has no such operand, unless the loop never changes it.
    """
    name, params = eqn.primitive.name, eqn.params
    operands: list[int | None] = list(range(len(eqn.invars)))
    if name in CALLS and CALLS[name] in params:
        return [(params[CALLS[name]], operands)]
    if name == "cond":
        return [(branch, operands[1:]) for branch in params["branches"]]
    if name == "scan":
        fixed, carried = scan_counts(eqn)
        return [(params["jaxpr"], _without_carry(params["jaxpr"], operands, fixed, carried))]
    if name == "while":
        for_test, fixed = params["cond_nconsts"], params["body_nconsts"]
        body = params["body_jaxpr"]
        feeds = _without_carry(body, operands[for_test:], fixed, len(opened(body).outvars))
        return [(params["cond_jaxpr"], operands[:for_test] + feeds[fixed:]), (body, feeds)]
    return None


def scan_counts(eqn: core.JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are fixed, and how many are carried."""
    if "ft_in" in eqn.params:
        fixed, carried, _ = map(len, eqn.params["ft_in"].unpack())
        return fixed, carried
    return eqn.params["num_consts"], eqn.params["num_carry"]


def bind(eqn: core.JaxprEqn, params: dict[str, Any], *arrays: Any) -> list[Any]:
    results = eqn.primitive.bind(*arrays, **eqn.primitive.get_bind_params(params))
    return list(results) if eqn.primitive.multiple_results else [results]


def with_bodies(eqn: core.JaxprEqn, new: Sequence[Any]) -> dict[str, Any]:
    """The equation's parameters, with `new` in place of `bodies(eqn)`."""
    name = eqn.primitive.name
    if name == "cond":
        return {**eqn.params, "branches": tuple(new)}
    keys = ("cond_jaxpr", "body_jaxpr") if name == "while" else (CALLS.get(name, "jaxpr"),)
    return {**eqn.params, **dict(zip(keys, new, strict=True))}


def _without_carry(body: Any, operands: list[int | None], start: int, count: int) -> list[int | None]:
    jaxpr = opened(body)
    changed = {start + i for i in range(count) if jaxpr.outvars[i] is not jaxpr.invars[start + i]}
    return [None if position in changed else operand for position, operand in enumerate(operands)]


def holds_products(eqn: core.JaxprEqn) -> bool:
    """Whether a product lies anywhere inside a higher-order equation."""
    values = (x for value in eqn.params.values() for x in (value if isinstance(value, tuple) else (value,)))
    return any(_has_products(opened(x)) for x in values if isinstance(x, core.Jaxpr | core.ClosedJaxpr))


def memoized(function: Any) -> Any:
    """Caches `function(jaxpr, *hashable)` for as long as the jaxpr lives."""
    cache: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()

    @functools.wraps(function)
    def cached(jaxpr: Any, *key: Any) -> Any:
        results = cache.setdefault(jaxpr, {})
        if key not in results:
            results[key] = function(jaxpr, *key)
        return results[key]

    return cached


@memoized
def _has_products(jaxpr: core.Jaxpr) -> bool:
    return any(e.primitive.name in PRODUCTS + OTHER_PRODUCTS or holds_products(e) for e in jaxpr.eqns)
