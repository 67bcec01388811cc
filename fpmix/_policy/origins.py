"""Tracks which parameter each value in a jaxpr comes from, so that a product can name its weight."""

from collections.abc import Sequence

from jax.extend import core

from fpmix._policy import jaxprs
from fpmix_core.policy.weights import CONSTANT, Kind, Origin, Origins, of_result

_KINDS = {
    **dict.fromkeys(jaxprs.PRODUCTS, Kind.PRODUCT),
    **dict.fromkeys(("gather", "dynamic_slice"), Kind.INDEXING),
    **dict.fromkeys(("mul", "div", "select_n"), Kind.MASKING),
}


@jaxprs.memoized
def trace(jaxpr: core.Jaxpr, inputs: Origins) -> dict[core.Var, Origin | None]:
    """The origin of each of the jaxpr's variables. Arrays that it closes over count as data."""
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    for eqn in jaxpr.eqns:
        name, operands = eqn.primitive.name, read(known, eqn.invars)
        if name in jaxprs.CALLS and (found := jaxprs.bodies(eqn)):
            body = jaxprs.opened(found[0].jaxpr)
            known.update(zip(eqn.outvars, read(trace(body, operands), body.outvars), strict=True))
        elif not jaxprs.holds_products(eqn):
            for v in eqn.outvars:
                known[v] = of_result(_KINDS.get(name, Kind.OTHER), operands, getattr(v.aval, "shape", ()))
    return known


def read(known: dict[core.Var, Origin | None], atoms: Sequence[jaxprs.Atom]) -> Origins:
    return tuple(CONSTANT if isinstance(atom, core.Literal) else known.get(atom) for atom in atoms)


def select(operands: Origins, positions: Sequence[int | None]) -> Origins:
    """The origins of a body's inputs, from `jaxprs.bodies`."""
    return tuple(None if position is None else operands[position] for position in positions)
