"""Lists what a policy does to each product of a jaxpr, without running it."""

from collections.abc import Iterator
from typing import NamedTuple

from fpmix._policy import jaxprs, origins, products
from fpmix_core.policy.decision import decide
from fpmix_core.policy.explanation import Product, Untouched
from fpmix_core.policy.policy import Policy
from fpmix_core.policy.weights import Origins


class Finding(NamedTuple):
    row: Product | Untouched
    deserves_warning: bool


def survey(policy: Policy, closed: jaxprs.AnyJaxpr, inputs: Origins) -> Iterator[Finding]:
    jaxpr = jaxprs.opened(closed)
    known = origins.trace(jaxpr, inputs)
    for eqn in jaxpr.eqns:
        name, operands = eqn.primitive.name, origins.read(known, eqn.invars)
        is_fp8 = name == "jit" and products.is_fp8(eqn)
        if is_fp8 or name in jaxprs.PRODUCTS + jaxprs.OTHER_PRODUCTS:
            decision = decide(policy, products.describe(eqn, operands))
            shape = () if decision.reason else jaxprs.array_type(eqn.invars[0 if decision.weight == 0 else 1]).shape
            yield Finding(decision.row("dot" if is_fp8 else name, shape), decision.warns)
        elif jaxprs.holds_products(eqn):
            bodies = jaxprs.bodies(eqn)
            if bodies is None:
                path = next((x.names[0] for x in operands if x is not None and x.names), None)
                reason = "fpmix does not enter this primitive, so the products inside run as written"
                yield Finding(Untouched(name, path, reason), deserves_warning=True)
            for body, feeds in bodies or ():
                yield from survey(policy, body, origins.select(operands, feeds))
