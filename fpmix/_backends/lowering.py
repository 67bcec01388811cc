"""Reads from JAX's lowering context where an operation will run."""

import functools
import math
from collections.abc import Sequence

import jax
from jax.interpreters import mlir

from fpmix._backends.choice import Target


def target_of(ctx: mlir.LoweringRuleContext) -> tuple[Target, mlir.ModuleContext]:
    """The target, and the context to lower for it in."""
    module = ctx.module_context
    platform, axes = (ctx.platforms or module.platforms)[0], module.axis_context
    devices = module.backend.devices() if module.backend else []
    capability = _capability(devices) if platform == "cuda" else None
    is_exported = module.lowering_parameters.for_export
    sizes_in = [size for aval in ctx.avals_in for size in aval.shape]  # type: ignore[attr-defined]
    is_symbolic = any(map(jax.export.is_symbolic_dim, sizes_in))
    target = functools.partial(Target, platform, capability, is_exported=is_exported, has_symbolic_shapes=is_symbolic)
    if isinstance(axes, mlir.SPMDAxisContext):
        is_partitioned = any(size > 1 for name, size in axes.mesh.shape.items() if name not in axes.manual_axes)
        reason = "its shard_map leaves some of the mesh's axes to XLA. Make them all manual, or none"
        return target(is_partitioned, reason), module
    if axes.num_devices == 1:
        return target(), module

    sizes = _mesh_sizes(ctx, axes.num_devices)
    if is_exported or len(devices) < axes.num_devices:
        return target(True, "a sharded program is being exported"), module
    if sizes is None:
        return target(True, "its arrays show no mesh. Call it under jax.set_mesh"), module
    # A partitioning rule needs a mesh to name shardings by, and devices to build it from, which may be any.
    # JAX would supply them if it saw the rule while tracing, but then refuses a program of two meshes or of none.
    mesh = jax.sharding.AbstractMesh(sizes, tuple(f"fpmix_{i}" for i in range(len(sizes))))
    for_rules = mlir.ShardingContext(axes.num_devices, tuple(devices[: axes.num_devices]), mesh)
    return target(True), module.replace(axis_context=for_rules)


def _capability(devices: Sequence[jax.Device]) -> tuple[int, int] | None:
    """The devices are a CPU's when `lowering_platforms` names another platform than theirs."""
    if not devices or not hasattr(devices[0], "compute_capability"):
        return None
    major, minor = devices[0].compute_capability.split(".")
    return int(major), int(minor)


def _mesh_sizes(ctx: mlir.LoweringRuleContext, count: int) -> tuple[int, ...] | None:
    """The sizes of a mesh that can name the operation's shardings: the user's, with each axis split into primes."""
    meshes = [aval.sharding.mesh for aval in ctx.avals_in]  # type: ignore[attr-defined]
    for mesh in (*meshes, jax.sharding.get_abstract_mesh()):
        if not mesh.empty and math.prod(mesh.axis_sizes) == count:
            return tuple(factor for size in mesh.axis_sizes for factor in _prime_factors(size))
    # `in_shardings` shows no mesh. But all meshes of 2**n devices, say, split into the same one.
    factors = _prime_factors(count)
    return tuple(factors) if len(set(factors)) == 1 else None


def _prime_factors(number: int) -> list[int]:
    smallest = next((n for n in range(2, number + 1) if number % n == 0), None)
    return [] if smallest is None else [smallest, *_prime_factors(number // smallest)]
