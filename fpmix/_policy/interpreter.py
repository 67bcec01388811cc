"""Re-interprets a jaxpr with its products narrowed and every type kept."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core, source_info_util

from fpmix._policy import custom_rules, jaxprs, origins, products
from fpmix._policy.shared_casts import SharedCasts
from fpmix_core.policy.policy import Policy, policy_without_fp8
from fpmix_core.policy.weights import Origins

_observer: contextvars.ContextVar[Any] = contextvars.ContextVar("observer", default=None)


@contextlib.contextmanager
def observing(observer: Any) -> Iterator[None]:
    """Hands each product of the outermost wrapped call to `observer`, in place of `products.run`."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


class Traced:
    """A function of arrays as a jaxpr. Anything in its result that is no array is kept aside."""

    def __init__(self, function: Callable[..., Any], arrays: Sequence[Any]) -> None:
        def flat(*arguments: Any) -> list[Any]:
            leaves, self._structure = jax.tree.flatten(function(*arguments))
            self._static = [None if isinstance(x, jax.Array | np.ndarray) else x for x in leaves]
            return [x for x, static in zip(leaves, self._static, strict=True) if static is None]

        with observing(None):
            self.jaxpr = jax.make_jaxpr(flat)(*arrays)

    def run(self, policy: Policy, inputs: Origins, arrays: Sequence[Any]) -> Any:
        return self.with_results(evaluate(policy, self.jaxpr, inputs, *arrays))

    def with_results(self, arrays: Sequence[Any]) -> Any:
        results = iter(arrays)
        return jax.tree.unflatten(self._structure, [next(results) if x is None else x for x in self._static])


def narrowed(policy: Policy, function: Callable[..., Any], inputs: Origins, *arrays: Any) -> Any:
    """`function(*arrays)` under the policy."""
    return Traced(function, arrays).run(policy, inputs, arrays)


def evaluate(policy: Policy, closed: Any, inputs: Origins, *arrays: Any) -> list[Any]:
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


def _run(policy: Policy, eqn: core.JaxprEqn, operands: Origins, arrays: list[Any], casts: SharedCasts) -> Sequence[Any]:
    name, observer = eqn.primitive.name, _observer.get()
    if observer and products.is_decided(eqn):
        raise ValueError("part of this model is wrapped already, so it would not run in float32. Audit the plain one.")
    if name in jaxprs.PRODUCTS:
        verdict = products.judge(policy, eqn, operands)
        if verdict.left_because:
            return jaxprs.bind(eqn, eqn.params, *arrays)
        return [observer(eqn, verdict, *arrays) if observer else products.run(eqn, verdict, casts, *arrays)]
    bodies = jaxprs.bodies(eqn) if jaxprs.holds_products(eqn) and not products.is_fp8(eqn) else None
    if bodies is None:
        return jaxprs.bind(eqn, eqn.params, *arrays)
    if name in ("custom_jvp_call", "custom_vjp_call"):
        original = functools.partial(jaxprs.bind, eqn, eqn.params)
        primal = functools.partial(evaluate, policy, bodies[0][0], operands)
        if observer:
            return observer.around(primal, original, arrays)
        if name == "custom_vjp_call":
            rule = functools.partial(narrowed, policy)
            return custom_rules.with_vjp(primal, original, rule, operands, eqn.params["num_consts"])(*arrays)
        # JAX transposes a tangent's products, which it cannot do to those in FP8.
        linear = functools.partial(narrowed, policy_without_fp8(policy))
        return custom_rules.with_jvp(primal, original, linear, operands, policy_without_fp8(policy) != policy)(*arrays)
    if name == "shard_map":
        # Its body can be traced only under its own mesh, which binding it again provides.
        mapped = jax.shard_map(
            lambda *shards: tuple(evaluate(policy, bodies[0][0], operands, *shards)),
            mesh=eqn.params["mesh"],
            in_specs=tuple(eqn.params["in_specs"]),
            out_specs=tuple(eqn.params["out_specs"]),
            axis_names=eqn.params["newly_manual_axes"],
            check_vma=eqn.params["check_vma"],
        )
        return jax.jit(mapped)(*arrays)
    rewritten = _rewritten.__wrapped__ if observer else _rewritten
    new = [rewritten(body, policy, origins.select(operands, feeds)) for body, feeds in bodies]
    return jaxprs.bind(eqn, jaxprs.with_bodies(eqn, new), *arrays)


@jaxprs.memoized
def _rewritten(body: Any, policy: Policy, inputs: Origins) -> Any:
    """A body of the same types. It is cached because JAX caches compilations by a body's identity."""
    avals = [v.aval for v in jaxprs.opened(body).invars]
    new = jax.make_jaxpr(lambda *arrays: evaluate(policy, body, inputs, *arrays))(*avals)
    return new if isinstance(body, core.ClosedJaxpr) else new.jaxpr
