"""Runs a kernel on each shard under a sharded `jit`. A bare FFI call would gather its arrays."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from fpmix_kernels.backends.portable import scaling as portable
from fpmix_kernels.moments import BLOCK

Axes = tuple[Hashable, ...]


def applies(arrays: Sequence[Any]) -> bool:
    """Whether the arrays lie on a mesh of several devices, outside `shard_map`."""
    meshes = {jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)}
    meshes = {mesh for mesh in meshes if not mesh.empty}
    traced = any(isinstance(x, jax.core.Tracer) for x in arrays)
    return traced and len(meshes) == 1 and all(mesh.size > 1 and not mesh.manual_axes for mesh in meshes)


def across(axes: Axes, found_inf: jax.Array, norm: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The flag and norm of a whole, from those of the devices along `axes`."""
    if not axes:
        return found_inf, norm

    def total(x: jax.Array) -> jax.Array:
        return jax.lax.psum(x, axes)

    def largest(x: jax.Array) -> jax.Array:
        return jax.lax.pmax(jax.lax.stop_gradient(x), axes)

    return total(found_inf.astype(jnp.int32)) > 0, portable.merged_norm(jnp, norm, largest, total)


def unscale(
    kernel: Callable[..., Any], write: bool, grads: list[Any], add_to: list[Any] | None, scale: Any, add_scale: Any
) -> Any:
    """`kernel`, which takes the remaining arguments and returns `(results, found_inf, norm)`, on each shard."""

    def partition(mesh: Any, arguments: Any, _: Any) -> Any:
        splits = [split_of(mesh, x) for x in arguments[0]]

        def on_each(grads: Any, add_to: Any, *scales: Any) -> Any:
            results: dict[int, Any] = {}
            verdicts, axes = [], [tuple(sorted(sum(split, ()), key=str)) for split in splits]
            for group in dict.fromkeys(axes):
                members = [i for i in range(len(grads)) if axes[i] == group]
                arrays, *verdict = kernel([grads[i] for i in members], add_to and [add_to[i] for i in members], *scales)
                results.update(zip(members, arrays, strict=write))
                verdicts.append(across(group, *verdict))
            return [results[i] for i in sorted(results)], *portable.merge(jnp, *zip(*verdicts, strict=True))

        shardings, whole = [NamedSharding(mesh, P(*split)) for split in splits], NamedSharding(mesh, P())
        return mesh, on_each, (shardings * write, whole, whole), (shardings, add_to and shardings, whole, whole)

    terms = [" ".join(f"g{i}_{axis}" for axis in range(x.ndim)) for i, x in enumerate(grads)]
    rule = f"{', '.join([*terms, *terms * bool(add_to), '', ''])} -> {', '.join([*terms * write, '', ''])}"
    return _call(kernel, partition, rule, grads, add_to, scale, add_scale)


def adam(kernel: Callable[..., Any], scalars: Any, grad: Any, state: tuple[Any, ...]) -> Any:
    """`kernel(scalars, first, grad, state)` on each shard. `state` is the weight, two moments and their scales."""
    leading = grad.ndim if state[-1] is None else state[-1].ndim - 1

    def partition(mesh: Any, arguments: Any, _: Any) -> Any:
        split = split_of(mesh, arguments[2][0])
        within = sum(split[leading:], ())
        whole_blocks = math.prod(grad.shape[leading:]) % (BLOCK * device_count(mesh, within)) == 0
        if within and not (whole_blocks and within == split[leading]):
            # The shards would cut through blocks that share a scale, so they become whole rows for the step.
            split = [*split[:leading], *[()] * (grad.ndim - leading)]
            split[0] += within * (grad.shape[0] % device_count(mesh, split[0] + within) == 0)

        def on_each(scalars: Any, grad: Any, state: Any) -> Any:
            return kernel(scalars, first_element(sum(split, ()), grad), grad, state)

        shardings = tuple(None if x is None else NamedSharding(mesh, P(*split[: x.ndim])) for x in arguments[2])
        whole = jax.tree.map(lambda _: NamedSharding(mesh, P()), arguments[0])
        return mesh, on_each, shardings, (whole, shardings[0], shardings)

    axes = [f"w{axis}" for axis in range(grad.ndim)]
    terms = [" ".join(axes)] * 3 + [" ".join([*axes[:leading], "blocks"])] * 2 * (state[-1] is not None)
    rule = f"{', '.join([*('settings' * x.ndim for x in scalars), terms[0], *terms])} -> {', '.join(terms)}"
    return _call(lambda scalars, *rest: kernel(scalars, jnp.int32(0), *rest), partition, rule, scalars, grad, state)


def first_element(axes: Axes, shard: Any) -> jax.Array:
    """The number of a shard's first value, counting shard by shard. Split along axis 0, that is its index."""
    index = jax.lax.axis_index(axes) if axes else jnp.int32(0)
    return (index.astype(jnp.uint32) * jnp.uint32(shard.size % 2**32)).astype(jnp.int32)


def by_rule(whole: Callable[..., Any], partition: Callable[..., Any], rule: str) -> Callable[..., Any]:
    """`whole`, as XLA is to partition it.

    Args:
        partition: Takes the mesh, the arguments and the results, with the shardings that XLA proposes. Returns the
            mesh, the function for each shard, and the shardings of its results and of its arguments.
        rule: The einsum along whose shared labels the shardings spread.
    """

    def outside_any_mesh(*given: Any) -> Any:
        mesh, on_each, *shardings = partition(*given)

        def run(*shards: Any) -> Any:
            # XLA calls this while it compiles, perhaps under the user's `set_mesh`.
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                return on_each(*shards)

        return mesh, run, *shardings

    def infer(mesh: Any, arguments: Any, results: Any) -> Any:
        return partition(mesh, arguments, results)[2]

    function = custom_partitioning(lambda *arrays: whole(*arrays))
    function.def_partition(outside_any_mesh, infer, sharding_rule=rule)
    return function


def _call(whole: Callable[..., Any], partition: Callable[..., Any], rule: str, *arguments: Any) -> Any:
    function = by_rule(whole, partition, rule)
    return jax.custom_batching.sequential_vmap(lambda *arrays: function(*arrays))(*arguments)


def split_of(mesh: Any, x: Any) -> list[Axes]:
    """The mesh axes along each axis of `x`. An uneven split is dropped: XLA would pad it with anything."""
    spec = [*getattr(x.sharding, "spec", ()), *[None] * x.ndim]
    split = [() if axes is None else axes if isinstance(axes, tuple) else (axes,) for axes in spec[: x.ndim]]
    return [axes if size % device_count(mesh, axes) == 0 else () for axes, size in zip(split, x.shape, strict=True)]


def device_count(mesh: Any, axes: Axes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)
