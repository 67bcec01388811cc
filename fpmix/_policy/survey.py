"""Lists what a policy does to each product of a jaxpr, without running it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from fpmix._policy import jaxprs, origins, products
from fpmix_core.policy.explanation import Product, Untouched
from fpmix_core.policy.policy import Policy
from fpmix_core.policy.weights import Origins, weight_of


class Finding(NamedTuple):
    row: Product | Untouched
    deserves_warning: bool = False


def survey(policy: Policy, closed: Any, inputs: Origins) -> Iterator[Finding]:
    jaxpr = jaxprs.opened(closed)
    known = origins.trace(jaxpr, inputs)
    for eqn in jaxpr.eqns:
        name, operands = eqn.primitive.name, origins.read(known, eqn.invars)
        is_fp8 = name == "jit" and products.is_fp8(eqn)
        if is_fp8 or name in jaxprs.PRODUCTS + jaxprs.OTHER_PRODUCTS:
            verdict = products.judge(policy, eqn, operands)
            if verdict.left_because:
                yield Finding(
                    Untouched("dot" if is_fp8 else name, verdict.path, verdict.left_because), not verdict.by_request
                )
            else:
                shape = eqn.invars[0 if verdict.weight == 0 else 1].aval.shape  # type: ignore[attr-defined]
                yield Finding(Product(name, verdict.path, shape, str(verdict.decision.compute), verdict.decision.rule))
        elif jaxprs.holds_products(eqn):
            bodies = jaxprs.bodies(eqn)
            if bodies is None:
                _, names = weight_of(tuple(x for x in operands if x and x.names)[:1])
                reason = "fpmix does not enter this primitive, so the products inside run as written"
                yield Finding(Untouched(name, names[0] if names else None, reason), deserves_warning=True)
            for body, feeds in bodies or ():
                yield from survey(policy, body, origins.select(operands, feeds))
