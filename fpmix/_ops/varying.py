"""The types of values inside `shard_map`: along which axes each differs from device to device."""

from collections.abc import Hashable

import jax


def varying_axes(x: object) -> frozenset[Hashable]:
    return jax.typeof(x).manual_axis_type.varying


def varying_alike(*arrays: jax.Array) -> list[jax.Array]:
    """The arrays, each typed as varying along every axis that any of them varies along."""
    axes = frozenset().union(*map(varying_axes, arrays))
    return [varying_along(axes, x) for x in arrays]


def varying_along(axes: frozenset[Hashable], x: jax.Array) -> jax.Array:
    more = axes - varying_axes(x)
    return jax.lax.pcast(x, tuple(more), to="varying") if more else x
