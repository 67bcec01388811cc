"""Runs a product in float32, and sends its statistics to the host. A callback gets out of any loop or branch."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util
from jax.typing import ArrayLike

from fpmix._ops import fp8
from fpmix._policy.custom_rules import FlatFunction
from fpmix._policy.jaxprs import array_type
from fpmix_core.audit.records import Record, Records, casts_of
from fpmix_core.policy.decision import Decision
from fpmix_core.policy.recipe import Recipe
from fpmix_kernels import contraction
from fpmix_kernels.backends.portable.statistics import EXPONENTS, Meter, Summary


def _count(exponents: jax.Array) -> jax.Array:
    return jnp.zeros(EXPONENTS, jnp.int32).at[exponents].add(1, mode="promise_in_bounds")


_METER = Meter(jnp, fp8, jax.lax.optimization_barrier, _count)
# Jitted, so that arrays of one shape are traced once.
_summary, _gradient = jax.jit(_METER.summary), jax.jit(_METER.gradient, static_argnums=1)


@dataclasses.dataclass
class Observer:
    records: Records
    _seen: list[Record] = dataclasses.field(default_factory=list)

    def run(self, eqn: core.JaxprEqn, decision: Decision, lhs: ArrayLike, rhs: ArrayLike) -> jax.Array:
        assert decision.compute is not None
        record = self.records.of(eqn.primitive.name, decision.path, _running_module(), jnp.shape(rhs), decision.compute)
        self._seen.append(record)
        weight = 1 if decision.weight is None else decision.weight
        return _product(record, eqn, weight, jnp.asarray(lhs, jnp.float32), jnp.asarray(rhs, jnp.float32))

    def around(self, body: FlatFunction, original: FlatFunction, arrays: list[jax.Array]) -> list[jax.Array]:
        """Runs a function whose derivative is the user's. Only the gradients that enter and leave it can be seen."""
        count = len(self._seen)
        body(*map(jax.lax.stop_gradient, arrays))
        inside = self._seen[count:]

        def tapped(values: list[jax.Array]) -> list[jax.Array]:
            for record in inside:
                values = [_with_gradient_noted(record, x) for x in values]
            return values

        return tapped(original(*tapped(arrays)))


def _running_module() -> str:
    scopes = str(source_info_util.current_name_stack()).split("/")
    # Without the transforms, which read like `jvp(Model)`.
    return "/".join(scope for scope in scopes if "(" not in scope)


def _product(record: Record, eqn: core.JaxprEqn, weight: int, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    result_type = array_type(eqn.outvars[0])
    params = {**eqn.params, "preferred_element_type": jnp.dtype(jnp.float32)}

    def as_written(x: jax.Array, w: jax.Array) -> jax.Array:
        operands = (x, w) if weight else (w, x)
        return eqn.primitive.bind(*operands, **params)

    def as_matrices(x: jax.Array, w: jax.Array, flipped: bool) -> jax.Array:
        return _measured(record, lambda x, w: x @ w.mT, x, w if flipped else w.mT)

    def measure(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            if isinstance(record.compute, Recipe):
                return contraction.contract(jnp, as_matrices, lhs, rhs, params["dimension_numbers"], weight)
            x, w = (lhs, rhs) if weight else (rhs, lhs)
            return _measured(record, as_written, x, w)

    if result_type.sharding.mesh.explicit_axes:
        # The statistics flatten and sum over sharded axes, so XLA is left to place them. Only the result is held.
        params["out_sharding"] = None
        measure = jax.sharding.auto_axes(measure, out_sharding=result_type.sharding)
    return measure(lhs, rhs).astype(result_type.dtype)


def _measured(record: Record, product: Callable[..., jax.Array], x: jax.Array, w: jax.Array) -> jax.Array:
    if not (x.size and w.size):
        return product(x, w)
    casts = casts_of(record.compute)

    def note(*summaries: Summary) -> None:
        for role, summary in zip(("x", "w", "output"), summaries, strict=True):
            record.add(role, summary)

    def on_result(dy: jax.Array) -> None:
        jax.debug.callback(functools.partial(record.add, "dy"), _gradient(dy, casts["dy"]))

    y = product(_with_gradient_noted(record, x), _with_gradient_noted(record, w))
    factors = jax.lax.stop_gradient((x, w))
    summaries, narrow = _METER.forward(product, factors, (casts["x"], casts["w"]), casts["output"])
    jax.debug.callback(note, *summaries, _summary(jax.lax.stop_gradient(y), narrow))
    return _tapped(on_result, y)


def _with_gradient_noted(record: Record, x: jax.Array) -> jax.Array:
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
