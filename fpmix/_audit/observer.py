"""Runs a product in float32, and sends its statistics to the host. A callback gets out of any loop or branch."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util

from fpmix import ops
from fpmix._policy.products import Verdict
from fpmix_core.audit.records import Record, Records, casts_of
from fpmix_core.policy.recipe import Recipe
from fpmix_kernels import contraction
from fpmix_kernels.backends.portable.statistics import EXPONENTS, Meter


def _count(exponents: jax.Array) -> jax.Array:
    return jnp.zeros(EXPONENTS, jnp.int32).at[exponents].add(1, mode="promise_in_bounds")


_METER = Meter(jnp, ops, jax.lax.optimization_barrier, _count)
# Jitted, so that arrays of one shape are traced once.
_summary, _gradient = jax.jit(_METER.summary), jax.jit(_METER.gradient, static_argnums=1)


@dataclasses.dataclass
class Observer:
    records: Records
    _seen: list[Record] = dataclasses.field(default_factory=list)

    def __call__(self, eqn: core.JaxprEqn, verdict: Verdict, lhs: Any, rhs: Any) -> jax.Array:
        self._seen.append(record := _record_of(self.records, eqn, verdict, rhs))
        return _product(record, eqn, verdict, lhs, rhs)

    def around(self, body: Callable[..., Any], original: Callable[..., Any], arrays: list[Any]) -> list[Any]:
        """Runs a function whose derivative is the user's. Only the gradients that enter and leave it can be seen."""
        count = len(self._seen)
        body(*map(jax.lax.stop_gradient, arrays))
        inside = self._seen[count:]

        def tapped(values: list[Any]) -> list[Any]:
            for record in inside:
                values = [_with_gradient_noted(record, x) for x in values]
            return values

        return tapped(original(*tapped(arrays)))


def _record_of(records: Records, eqn: core.JaxprEqn, verdict: Verdict, rhs: Any) -> Record:
    # Without the transforms, which read like `jvp(Model)`.
    module = "/".join(scope for scope in str(source_info_util.current_name_stack()).split("/") if "(" not in scope)
    return records.of(eqn.primitive.name, verdict.path, module, jnp.shape(rhs), verdict.decision.compute)


def _product(record: Record, eqn: core.JaxprEqn, verdict: Verdict, lhs: Any, rhs: Any) -> jax.Array:
    lhs, rhs, weight = jnp.asarray(lhs, jnp.float32), jnp.asarray(rhs, jnp.float32), int(verdict.weight != 0)

    def as_written(x: Any, w: Any) -> Any:
        operands = (x, w) if weight else (w, x)
        return eqn.primitive.bind(*operands, **{**eqn.params, "preferred_element_type": jnp.dtype(jnp.float32)})

    def as_matrices(x: Any, w: Any, flipped: bool) -> Any:
        return _measured(record, lambda x, w: x @ w.mT, x, w if flipped else w.mT)

    with jax.default_matmul_precision("highest"):
        if isinstance(record.compute, Recipe):
            y = contraction.contract(jnp, as_matrices, lhs, rhs, eqn.params["dimension_numbers"], weight)
        else:
            y = _measured(record, as_written, *((lhs, rhs) if weight else (rhs, lhs)))
    return y.astype(eqn.outvars[0].aval.dtype)  # type: ignore[attr-defined]


def _measured(record: Record, product: Callable[..., Any], x: Any, w: Any) -> jax.Array:
    if not (x.size and w.size):
        return product(x, w)
    casts = casts_of(record.compute)

    def note(*summaries: Any) -> None:
        for role, summary in zip(("x", "w", "output"), summaries, strict=True):
            record.add(role, summary)

    def on_result(dy: jax.Array) -> None:
        jax.debug.callback(functools.partial(record.add, "dy"), _gradient(dy, casts["dy"]))

    y = product(_with_gradient_noted(record, x), _with_gradient_noted(record, w))
    factors = jax.lax.stop_gradient((x, w))
    summaries, narrow = _METER.forward(product, factors, (casts["x"], casts["w"]), casts["output"])
    jax.debug.callback(note, *summaries, _summary(jax.lax.stop_gradient(y), narrow))
    return _tapped(on_result, y)


def _with_gradient_noted(record: Record, x: Any) -> Any:
    if record.compute != "fp16" or jnp.result_type(x) != jnp.float32 or not jnp.size(x):
        return x
    return _tapped(lambda grad: jax.debug.callback(record.add_gradient, _METER.amax(grad)), x)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tapped(on_gradient: Callable[[jax.Array], None], x: jax.Array) -> jax.Array:
    return x


def _show_gradient(on_gradient: Callable[[jax.Array], None], _: None, grad: jax.Array) -> tuple[jax.Array]:
    on_gradient(grad)
    return (grad,)


_tapped.defvjp(lambda _, x: (x, None), _show_gradient)
