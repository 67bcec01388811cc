"""Re-interprets a jaxpr with its products narrowed and every type kept."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, Protocol, TypeVar

import jax
import numpy as np
from jax.extend import core, source_info_util
from jax.typing import ArrayLike

from fpmix._policy import custom_rules, jaxprs, origins, products
from fpmix._policy.custom_rules import FlatFunction
from fpmix._policy.shared_casts import SharedCasts
from fpmix_core.policy.decision import Decision, decide
from fpmix_core.policy.policy import Policy, policy_without_fp8
from fpmix_core.policy.weights import Origins

Result = TypeVar("Result")


class ProductObserver(Protocol):
    """What runs the products during an audit."""

    def run(self, eqn: core.JaxprEqn, decision: Decision, lhs: ArrayLike, rhs: ArrayLike) -> jax.Array: ...

    def around(self, body: FlatFunction, original: FlatFunction, arrays: list[jax.Array]) -> list[jax.Array]:
        """Runs a function with a derivative of its own. `body` is that function, with its products observed."""


_observer: contextvars.ContextVar[ProductObserver | None] = contextvars.ContextVar("observer", default=None)


@contextlib.contextmanager
def observing(observer: ProductObserver | None) -> Iterator[None]:
    """Hands each product of the outermost wrapped call to `observer`, in place of `products.run`."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


class Traced(Generic[Result]):
    """A function of arrays as a jaxpr. Anything in its result that is no array is kept aside."""

    def __init__(self, function: Callable[..., Result], arrays: Sequence[object]) -> None:
        def flat(*arguments: jax.Array) -> list[ArrayLike]:
            leaves, self._structure = jax.tree.flatten(function(*arguments))
            self._static = [None if isinstance(x, jax.Array | np.ndarray) else x for x in leaves]
            return [x for x, static in zip(leaves, self._static, strict=True) if static is None]

        with observing(None):
            self.jaxpr = jax.make_jaxpr(flat)(*arrays)

    def run(self, policy: Policy, inputs: Origins, arrays: Sequence[ArrayLike]) -> Result:
        return self.with_results(evaluate(policy, self.jaxpr, inputs, *arrays))

    def with_results(self, arrays: Sequence[object]) -> Result:
        results = iter(arrays)
        return jax.tree.unflatten(self._structure, [next(results) if x is None else x for x in self._static])


def narrowed(policy: Policy, function: Callable[..., Result], inputs: Origins, *arrays: ArrayLike) -> Result:
    """`function(*arrays)` under the policy."""
    return Traced(function, arrays).run(policy, inputs, arrays)


def evaluate(policy: Policy, closed: jaxprs.AnyJaxpr, inputs: Origins, *arrays: ArrayLike) -> list[jax.Array]:
    jaxpr = jaxprs.opened(closed)
    known = origins.trace(jaxpr, inputs)
    values, casts = jaxprs.Values(closed, arrays), SharedCasts(jaxpr)
    # Outside jit the values are real arrays, so each is dropped after its last use.
    last_use = {v: eqn for eqn in jaxpr.eqns for v in eqn.invars if isinstance(v, core.Var)}
    kept = {v for v in jaxpr.outvars if isinstance(v, core.Var)}
    for eqn in jaxpr.eqns:
        source = eqn.source_info
        name_stack = source_info_util.current_name_stack() + source.name_stack
        with source_info_util.user_context(source.traceback, name_stack=name_stack), eqn.ctx.manager:
            results = _run(policy, eqn, origins.read(known, eqn.invars), values.read(eqn.invars), casts)
        casts.move_past(eqn)
        values.update(zip(eqn.outvars, results, strict=True))
        for v in eqn.invars:
            if isinstance(v, core.Var) and last_use[v] is eqn and v not in kept:
                values.pop(v, None)
    return values.read(jaxpr.outvars)


def _run(
    policy: Policy, eqn: core.JaxprEqn, operands: Origins, arrays: list[jax.Array], casts: SharedCasts
) -> Sequence[jax.Array]:
    name, observer = eqn.primitive.name, _observer.get()
    if observer and products.is_decided(eqn):
        raise ValueError("part of this model is wrapped already, so it would not run in float32. Audit the plain one.")
    if name in jaxprs.PRODUCTS:
        decision = decide(policy, products.describe(eqn, operands))
        if decision.compute is None:
            return jaxprs.bind(eqn, eqn.params, *arrays)
        if observer:
            return [observer.run(eqn, decision, *arrays)]
        weight = 1 if decision.weight is None else decision.weight
        return [products.run(eqn, decision.compute, weight, operands[weight], casts, *arrays)]
    bodies = jaxprs.bodies(eqn) if jaxprs.holds_products(eqn) and not products.is_fp8(eqn) else None
    if bodies is None:
        return jaxprs.bind(eqn, eqn.params, *arrays)
    if name in ("custom_jvp_call", "custom_vjp_call"):
        return _run_with_custom_rule(policy, eqn, bodies[0].jaxpr, operands, arrays)
    if name == "shard_map":
        # Its body can be traced only under its own mesh, which binding it again provides.
        mapped = jax.shard_map(
            lambda *shards: tuple(evaluate(policy, bodies[0].jaxpr, operands, *shards)),
            mesh=eqn.params["mesh"],
            in_specs=tuple(eqn.params["in_specs"]),
            out_specs=tuple(eqn.params["out_specs"]),
            axis_names=eqn.params["newly_manual_axes"],
            check_vma=eqn.params["check_vma"],
        )
        return jax.jit(mapped)(*arrays)
    # An observed body reports to one audit, so it must not be kept.
    rewritten = _rewritten if observer else _cached_rewritten
    new = [rewritten(body, policy, origins.select(operands, feeds)) for body, feeds in bodies]
    return jaxprs.bind(eqn, jaxprs.with_bodies(eqn, new), *arrays)


def _run_with_custom_rule(
    policy: Policy, eqn: core.JaxprEqn, body: jaxprs.AnyJaxpr, operands: Origins, arrays: list[jax.Array]
) -> list[jax.Array]:
    original = functools.partial(jaxprs.bind, eqn, eqn.params)
    primal = functools.partial(evaluate, policy, body, operands)
    if observer := _observer.get():
        return observer.around(primal, original, arrays)
    if eqn.primitive.name == "custom_vjp_call":
        rule = functools.partial(narrowed, policy)
        return custom_rules.with_vjp(primal, original, rule, operands, eqn.params["num_consts"])(*arrays)
    # JAX transposes a tangent's products, which it cannot do to those in FP8.
    for_tangents = policy_without_fp8(policy)
    rule = functools.partial(narrowed, for_tangents)
    return custom_rules.with_jvp(primal, original, rule, operands, tangents_only=for_tangents != policy)(*arrays)


def _rewritten(body: jaxprs.AnyJaxpr, policy: Policy, inputs: Origins) -> jaxprs.AnyJaxpr:
    """A body of the same types."""
    avals = [v.aval for v in jaxprs.opened(body).invars]
    new = jax.make_jaxpr(lambda *arrays: evaluate(policy, body, inputs, *arrays))(*avals)
    return new if isinstance(body, core.ClosedJaxpr) else new.jaxpr


# JAX caches compilations by a body's identity.
_cached_rewritten = jaxprs.memoized(_rewritten)
