"""`unscale` and `update_scale` for JAX."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fpmix._backends import ffi
from fpmix._backends.native import Target
from fpmix._ops import partitioned
from fpmix._ops.leaves import Leaves, result_dtype
from fpmix._ops.primitive import Batch, Function, Operation, mapped
from fpmix._ops.varying import varying_axes
from fpmix_kernels import abi, scale_rule
from fpmix_kernels.backends.portable import scaling as portable
from fpmix_kernels.backends.selection import Request, Work, choose, request_for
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
    request = request_for(backend)

    results = list(leaves.arrays)
    flags, norms = [], []
    # An operation types all its results alike, so leaves that vary over different axes go apart.
    for members in group_by_axes(leaves.arrays, varying_axes).values():
        inputs = [leaves.arrays[i] for i in members] + ([] if addends is None else [addends[i] for i in members])
        found_inf, norm, *arrays = _Unscale(request, len(members), writes=True)(*scaling_args, *inputs)
        for i, array in zip(members, arrays, strict=True):
            results[i] = array
        flags.append(found_inf)
        norms.append(norm)
    return leaves.rebuild(results), *portable.merge(jnp, flags, norms)


def measure(arrays: Arrays, scale: jax.Array, backend: str | None = None) -> tuple[jax.Array, jax.Array]:
    """The overflow flag and norm that `unscale` would give, for one read and no write."""
    found_inf, norm = _Unscale(request_for(backend), len(arrays), writes=False)(scale, jnp.float32(1), *arrays)
    return found_inf, norm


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
    counters = jnp.stack([getattr(state, name) for name in COUNTERS])
    update = _UpdateScale(request_for(backend), tuple(arguments.items()))
    scale, counters = update(jax.lax.stop_gradient(state.loss_scale), counters, found_inf)
    return state._replace(loss_scale=scale, found_inf=found_inf, **dict(zip(COUNTERS, counters, strict=True)))


def _as_scalar(name: str, value: Any, dtype: str) -> jax.Array:
    if np.size(value) != 1:
        raise ValueError(f"{name} must be a scalar, not of shape {np.shape(value)}. For a batch, use vmap.")
    return jnp.asarray(value, dtype).reshape(())


def _as_scale(name: str, value: Any) -> jax.Array:
    return _as_scalar(name, value if isinstance(value, jax.Array) else scale_rule.as_divisor(name, value), "float32")


@dataclasses.dataclass(frozen=True)
class _UpdateScale(Operation):
    """Takes the scale, the counters and the overflow flag, and returns the first two."""

    request: Request
    rule: tuple[tuple[str, Any], ...]

    def portable(self, scale: Any, counters: Any, found_inf: Any) -> Arrays:
        by_name = dict(zip(COUNTERS, counters, strict=True))
        state = ScalerState(loss_scale=scale, found_inf=found_inf, grad_norm=None, **by_name)
        state = portable.update_scale(jnp, state, found_inf, **dict(self.rule))
        return [state.loss_scale, jnp.stack([getattr(state, name) for name in COUNTERS])]

    def outline(self, scale: Any, counters: Any, found_inf: Any) -> Arrays:
        return [scale, counters]

    def compiled_for(self, target: Target, batch: Batch) -> Function:
        def native(scale: Any, counters: Any, found_inf: Any) -> Arrays:
            attributes = {k: np.float64(v) if isinstance(v, float) else np.int64(v) for k, v in self.rule}
            results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (scale, counters)]
            call = ffi.call(target.platform, "update_scale", results, aliases={0: 0, 1: 1})
            return call(scale, counters, found_inf, **attributes)

        is_native = target.choose(self.request, Work("update_scale")).name == "native"
        return mapped(native if is_native else self.portable, batch)


@dataclasses.dataclass(frozen=True)
class _Unscale(Operation):
    """Takes both scales, `count` gradients and perhaps their addends. Returns the flag, the norm and any results."""

    request: Request
    count: int
    writes: bool

    def portable(self, *arrays: Any) -> Arrays:
        return self._with(functools.partial(_portable, self.writes), *arrays)

    def outline(self, scale: Any, _: Any, *arrays: Any) -> Arrays:
        grads = arrays[: self.count] if self.writes else ()
        return [scale > 0, scale, *(grad.astype(result_dtype(grad)) for grad in grads)]

    def compiled_for(self, target: Target, batch: Batch) -> Function:
        name = target.choose(self.request, Work("unscale" if self.writes else "measure"), has_rule=True).name
        if name == "portable":
            return mapped(self.portable, batch)
        kernel: Callable[..., Unscaled] = functools.partial(_native, target.platform, self.writes)
        if name == "pallas":
            kernel = functools.partial(_pallas, target.platform, self.request)
        if target.follows_rules:
            kernel = functools.partial(partitioned.unscale, kernel, self.writes)
        return mapped(functools.partial(self._with, kernel), batch)

    def _with(self, kernel: Callable[..., Unscaled], scale: Any, add_scale: Any, *arrays: Any) -> Arrays:
        grads, add_to = list(arrays[: self.count]), list(arrays[self.count :])
        results, found_inf, norm = kernel(grads, add_to or None, scale, add_scale)
        return [found_inf, norm, *results]


def _portable(write: bool, grads: Arrays, add_to: Arrays | None, scale: Any, add_scale: Any) -> Unscaled:
    results = portable.unscale(jnp, grads, scale, add_to, add_scale)
    return results if write else [], *portable.measure(jnp, results, scale)


def _pallas(platform: str, request: Request, grads: Arrays, *others: Any) -> Unscaled:
    from fpmix_kernels.backends.pallas.unscale import unscale

    if any(x.dtype == jnp.float64 for x in grads):
        choose(request, platform, obstacle="it takes no float64")
    return unscale(grads, *others, interpret=platform == "cpu")


def _native(platform: str, write: bool, grads: Arrays, add_to: Arrays | None, scale: Any, add_scale: Any) -> Unscaled:
    results = [jax.ShapeDtypeStruct(g.shape, result_dtype(g)) for g in grads] if write else []
    # A result takes over its addend's buffer or else its gradient's, so donation makes it in place.
    aliases = {}
    for i, result in enumerate(results):
        if add_to is not None and add_to[i].dtype == result.dtype:
            aliases[2 + len(grads) + i] = 2 + i
        elif grads[i].dtype == result.dtype:
            aliases[2 + i] = 2 + i
    scalars = [jax.ShapeDtypeStruct((), jnp.bool), jax.ShapeDtypeStruct((), jnp.float32)]
    call = ffi.call(platform, "unscale", scalars + results, workspace=abi.NORM_WORKSPACE, aliases=aliases)
    found_inf, norm, *arrays = call(scale, add_scale, *grads, *(add_to or ()), count=np.int64(len(grads)))
    return arrays, found_inf, norm
