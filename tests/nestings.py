"""Ways to put `x @ w` inside JAX's higher-order functions."""

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P


@jax.custom_jvp
def with_jvp(w, x):
    return x @ w


with_jvp.defjvp(lambda p, t: (p[1] @ p[0], 3 * (p[1] @ t[0]) + t[1] @ p[0]))


@jax.custom_vjp
def with_vjp(w, x):
    return x @ w


with_vjp.defvjp(lambda w, x: (x @ w, (w, x)), lambda saved, g: (3 * saved[1].T @ g, g @ saved[0].T))


def in_shard_map(w, x):
    mesh = jax.make_mesh((2,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.shard_map(lambda w, x: x @ w, mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x"))(w, x)


NESTINGS = {
    "raw": lambda w, x: x @ w,
    "einsum": lambda w, x: jnp.einsum("oi,bi->bo", w.T, x),
    "jit": jax.jit(lambda w, x: x @ w),
    "scan": lambda w, x: jax.lax.scan(lambda h, _: (jnp.tanh(h @ w), None), x, length=2)[0],
    "scan over weights": lambda w, x: jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, jnp.stack([w, w]))[0],
    "fori": lambda w, x: jax.lax.fori_loop(0, 2, lambda _, h: jnp.tanh(h @ w), x),
    "cond": lambda w, x: jax.lax.cond(x[0, 0] > 0, lambda: x @ w, lambda: -x @ w),
    "remat": jax.checkpoint(lambda w, x: jnp.tanh(x @ w)),
    "vmap": jax.vmap(lambda w, x: x @ w, in_axes=(None, 0)),
    "shard_map": in_shard_map,
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
    "custom_vjp in scan": lambda w, x: jax.lax.scan(lambda h, _: (with_vjp(w, h) / 3, None), x, length=2)[0],
    "conv": lambda w, x: jax.lax.conv(x[None], w.reshape(8, 4, 2), (1,), "VALID"),
}
