"""`unscale` and `update_scale` for JAX."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fpmix._ops import native, partitioned
from fpmix._ops.leaves import Leaves, result_dtype
from fpmix_kernels import abi, scale_rule
from fpmix_kernels.backend import Work
from fpmix_kernels.portable import scaling as portable
from fpmix_kernels.scale_rule import COUNTERS, STATE_DTYPES, ScalerState, ScaleRule

Arrays = list[jax.Array]
Unscaled = tuple[Arrays, jax.Array, jax.Array]


def unscale(
    grads: Any, scale: Any, *, add_to: Any = None, add_scale: Any = 1.0, backend: str | None = None
) -> tuple[Any, jax.Array, jax.Array]:
    """Computes `grads / scale + add_to / add_scale` over a whole tree, in one pass.

    Half-precision leaves come back as float32; integer and `float0` leaves pass through.

    Returns:
        The new tree, whether any of its values is non-finite, and its L2 norm. Inside `shard_map`
        the last two describe this device's part.
    """
    scaling_args = _as_scale("scale", scale), _as_scale("add_scale", add_scale)
    scale_rule.check_add_scale(add_to, add_scale)
    leaves = Leaves(grads)
    addends = None if add_to is None else leaves.addends(add_to)
    run = _kernel(backend, leaves.arrays, write=True)

    results = list(leaves.arrays)
    flags, norms = [], []
    # A native call types all its results alike, so leaves that vary over different axes go apart.
    for members in group_by_axes(leaves.arrays, native.varying_axes).values():
        chosen = None if addends is None else [addends[i] for i in members]
        arrays, found_inf, norm = run([leaves.arrays[i] for i in members], chosen, *scaling_args)
        for i, array in zip(members, arrays, strict=True):
            results[i] = array
        flags.append(found_inf)
        norms.append(norm)
    return leaves.rebuild(results), *portable.merge(jnp, flags, norms)


def measure(arrays: Arrays, scale: jax.Array, backend: str | None = None) -> tuple[jax.Array, jax.Array]:
    """The overflow flag and norm that `unscale` would give, for one read and no write."""
    return _kernel(backend, arrays, write=False)(arrays, None, scale, jnp.float32(1))[1:]


def group_by_axes(arrays: Arrays, axes_of: Callable[[jax.Array], frozenset[Any]]) -> dict[Any, list[int]]:
    """The positions of the arrays, by their axes. There is always at least one group."""
    groups: dict[Any, list[int]] = defaultdict(list)
    for position, array in enumerate(arrays):
        groups[axes_of(array)].append(position)
    return groups or {frozenset(): []}


def update_scale(state: ScalerState, found_inf: Any, rule: ScaleRule, *, backend: str | None = None) -> ScalerState:
    """The state after a step that was clean, or skipped if `found_inf`. `grad_norm` is kept."""
    arguments = scale_rule.kernel_arguments(rule)
    scale_rule.check_state(state)
    state = ScalerState(*map(_as_scalar, state._fields, state, STATE_DTYPES))
    found_inf = _as_scalar("found_inf", found_inf, "bool")
    if native.choose(backend, Work("update_scale")).name == "portable":
        return portable.update_scale(jnp, state, found_inf, **arguments)
    inputs = jax.lax.stop_gradient(state.loss_scale), jnp.stack([getattr(state, name) for name in COUNTERS])
    attributes = {k: np.float64(v) if isinstance(v, float) else np.int64(v) for k, v in arguments.items()}
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in inputs]
    scale, counters = native.call("update_scale", results, aliases={0: 0, 1: 1})(*inputs, found_inf, **attributes)
    return state._replace(loss_scale=scale, found_inf=found_inf, **dict(zip(COUNTERS, counters, strict=True)))


def _as_scalar(name: str, value: Any, dtype: str) -> jax.Array:
    if np.size(value) != 1:
        raise ValueError(f"{name} must be a scalar, not of shape {np.shape(value)}. For a batch, use vmap.")
    return jnp.asarray(value, dtype).reshape(())


def _as_scale(name: str, value: Any) -> jax.Array:
    return _as_scalar(name, value if isinstance(value, jax.Array) else scale_rule.as_divisor(name, value), "float32")


def _kernel(backend: str | None, arrays: Arrays, write: bool) -> Callable[..., Unscaled]:
    per_shard = partitioned.applies(arrays)
    name = native.choose(backend, Work("unscale" if write else "measure"), per_shard=per_shard).name
    if name == "pallas" and any(x.dtype == jnp.float64 for x in arrays):
        native.choose(backend, obstacle="it takes no float64")
    return functools.partial(_portable, write) if name == "portable" else functools.partial(_fused, name, write)


def _portable(write: bool, grads: Arrays, add_to: Arrays | None, scale: Any, add_scale: Any) -> Unscaled:
    results = portable.unscale(jnp, grads, scale, add_to, add_scale)
    return results if write else [], *portable.measure(jnp, results, scale)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _fused(backend: str, write: bool, *arguments: Any) -> Unscaled:
    if backend == "native":
        kernel = functools.partial(_native, write)
        return (
            partitioned.unscale(kernel, write, *arguments) if partitioned.applies(arguments[0]) else kernel(*arguments)
        )
    from fpmix_kernels.pallas.unscale import unscale

    return unscale(*arguments, interpret=native.pallas_interpreter())


def _native(write: bool, grads: Arrays, add_to: Arrays | None, scale: Any, add_scale: Any) -> Unscaled:
    results = [jax.ShapeDtypeStruct(g.shape, result_dtype(g)) for g in grads] if write else []
    # A result takes over its addend's buffer or else its gradient's, so donation makes it in place.
    aliases = {}
    for i, result in enumerate(results):
        if add_to is not None and add_to[i].dtype == result.dtype:
            aliases[2 + len(grads) + i] = 2 + i
        elif grads[i].dtype == result.dtype:
            aliases[2 + i] = 2 + i
    scalars = [jax.ShapeDtypeStruct((), jnp.bool), jax.ShapeDtypeStruct((), jnp.float32)]
    call = native.call("unscale", scalars + results, workspace=abi.NORM_WORKSPACE, aliases=aliases)
    found_inf, norm, *arrays = call(scale, add_scale, *grads, *(add_to or ()), count=np.int64(len(grads)))
    return arrays, found_inf, norm


@_fused.defjvp
def _fused_jvp(backend: str, write: bool, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Unscaled, Unscaled]:
    return _fused(backend, write, *primals), jax.jvp(functools.partial(_portable, write), primals, tangents)[1]
