"""The JAX primitive behind every operation. It puts off the choice of a back end until the program is lowered.

While JAX traces a function, nothing says which platform it will be compiled for, or on how many devices.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import cast

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.extend.mlir import ir, lower_with_sharding_in_types
from jax.interpreters import ad, batching, mlir, partial_eval

from fpmix._backends import lowering
from fpmix._backends.choice import Target
from fpmix._ops.varying import varying_alike, varying_along, varying_axes

Arrays = Sequence[jax.Array]
Function = Callable[..., Arrays]
# For each `vmap` around an operation, outermost first: which of its arrays have that axis in front.
Batch = tuple[tuple[bool, ...], ...]


class Operation(abc.ABC):
    """A function from arrays to a list of arrays. Each is a frozen dataclass, since JAX caches by its value."""

    @abc.abstractmethod
    def portable(self, *arrays: jax.Array) -> Arrays:
        """The operation in `jax.numpy`, which gives it its derivative."""

    def outline(self, *arrays: jax.Array) -> Arrays:
        """Arrays of the results' types. Their values are never computed."""
        return self.portable(*arrays)

    @abc.abstractmethod
    def compiled_for(self, target: Target, batch: Batch) -> Function:
        """What runs there, under each `vmap` of the batch."""

    def reduced_to(self, used: list[bool]) -> tuple["Operation", list[bool]]:
        """An operation that has at least the `used` results, and which of this one's it has."""
        return self, [True] * len(used)

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        return _primitive.bind(*arrays, operation=self, batch=())


def mapped(function: Function, batch: Batch) -> Function:
    """`function` under each `vmap` of the batch."""
    for has_axis in reversed(batch):
        function = jax.vmap(function, in_axes=tuple(0 if has else None for has in has_axis))
    return function


_primitive = core.Primitive("fpmix")
_primitive.multiple_results = True


@functools.partial(jax.jit, static_argnames=("operation", "batch"))
def _jitted(*arrays: jax.Array, operation: Operation, batch: Batch) -> list[jax.Array]:
    if not isinstance(arrays[0], jax.core.Tracer):
        # `jax_debug_nans` or `jax_debug_infs` has found one, and calls this without jit to learn where it came from.
        raise FloatingPointError(f"invalid value (nan or inf) encountered in fpmix's {type(operation).__name__}")
    return _primitive.bind(*arrays, operation=operation, batch=batch)


@_primitive.def_impl
def _run(*arrays: jax.Array, operation: Operation, batch: Batch) -> list[jax.Array]:
    with jax.disable_jit(False):
        return _jitted(*arrays, operation=operation, batch=batch)


@_primitive.def_abstract_eval
def _types(*avals: jax.core.ShapedArray, operation: Operation, batch: Batch) -> list[jax.core.AbstractValue]:
    def outline(*arrays: jax.Array) -> list[jax.Array]:
        results = mapped(operation.outline, batch)(*varying_alike(*arrays))
        axes = frozenset().union(*map(varying_axes, arrays))
        return [varying_along(axes, x) for x in results]

    return [aval.update(weak_type=False) for aval in jax.make_jaxpr(outline)(*avals).out_avals]


def _batched(
    arrays: Arrays, axes: Sequence[int | None], *, operation: Operation, batch: Batch
) -> tuple[Arrays, list[int]]:
    arrays = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in zip(arrays, axes, strict=True)]
    results = _primitive.bind(*arrays, operation=operation, batch=(tuple(axis is not None for axis in axes), *batch))
    return results, [0] * len(results)


def _differentiated(
    arrays: Arrays, tangents: Arrays, *, operation: Operation, batch: Batch
) -> tuple[Arrays, list[object]]:
    results = _primitive.bind(*arrays, operation=operation, batch=batch)
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]

    def of_moving(*values: jax.Array) -> list[jax.Array]:
        replaced = dict(zip(moving, values, strict=True))
        made = mapped(operation.portable, batch)(*varying_alike(*(replaced.get(i, x) for i, x in enumerate(arrays))))
        return [varying_along(varying_axes(result), x) for result, x in zip(results, made, strict=True)]

    _, pushed = jax.jvp(of_moving, [arrays[i] for i in moving], [tangents[i] for i in moving])
    return results, [ad.Zero(jax.typeof(t)) if t.dtype == jax.dtypes.float0 else t for t in pushed]


def _pruned(used: list[bool], *rest: list[bool] | core.JaxprEqn) -> tuple[list[bool], core.JaxprEqn | None]:
    # From 0.12.2 on, JAX says before the equation which inputs are live. That matters only to one with effects.
    eqn = cast(core.JaxprEqn, rest[-1])
    if not any(used):
        return [False] * len(eqn.invars), None
    operation, kept = eqn.params["operation"].reduced_to(used)
    results = [v for v, is_kept in zip(eqn.outvars, kept, strict=True) if is_kept]
    return [True] * len(eqn.invars), eqn.replace(outvars=results, params={**eqn.params, "operation": operation})


def _lowered(ctx: mlir.LoweringRuleContext, *values: ir.Value, operation: Operation, batch: Batch) -> list[ir.Value]:
    target, module = lowering.target_of(ctx)
    # The types have been checked. Without their meshes, no kernel needs to know of explicit or manual axes.
    bare = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in ctx.avals_in]  # type: ignore[attr-defined]
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        rule = mlir.lower_fun(operation.compiled_for(target, batch))
        results = rule(dataclasses.replace(ctx, module_context=module, avals_in=bare), *values)
    return [lower_with_sharding_in_types(ctx, x, aval) for x, aval in zip(results, ctx.avals_out, strict=True)]


batching.primitive_batchers[_primitive] = _batched
ad.primitive_jvps[_primitive] = _differentiated
partial_eval.dce_rules[_primitive] = _pruned
# With a rule of its own, each platform is lowered apart when one program is exported for several.
for _platform in (None, "cpu", "cuda", "rocm", "tpu"):
    mlir.register_lowering(_primitive, _lowered, platform=_platform)
