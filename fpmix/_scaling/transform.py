"""The loss scaler as an optax transform."""

import warnings
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fpmix import _trees
from fpmix._scaling import nesting
from fpmix._scaling.state import as_arrays, scaler_state
from fpmix._state import handoff
from fpmix._state.scaler import Scaler, unless
from fpmix_kernels import scale_rule
from fpmix_kernels.moments import GradientCheck
from fpmix_kernels.pickling import pickled_as
from fpmix_kernels.scale_rule import ScalerState

_INEXACT_SKIP = """\
A loss scaler in optax.chain is being stepped by tx.update. On overflow the later links get zero \
gradients, so momentum and weight decay still move the weights. For an exact skip, use either:
    params, opt_state = fpmix.apply_gradients(tx, grads, opt_state, params)
    tx = fpmix.dynamic_scale(optimizer)"""


@pickled_as("fpmix._ScaledState")
class ScaledState(NamedTuple):
    """The state of `dynamic_scale(inner)`."""

    scaler: ScalerState
    inner_state: optax.OptState


def dynamic_scale(
    inner: Any = None, *, max_norm: Any = None, axis_name: Hashable = None, **rule: Any
) -> optax.GradientTransformationExtraArgs:
    """Unscales gradients, skips steps that overflow and adapts the loss scale.

    The gradients must come from `fpmix.value_and_grad` or `fpmix.scale_loss`. Those of a plain
    `jax.grad` look the same, and would be divided by the scale all the same.

    Args:
        inner: The transform to guard. Without one, this is the first link of an `optax.chain`, to
            be stepped by `fpmix.apply_gradients`.
        max_norm: Clips the unscaled gradients to this global L2 norm.
        axis_name: The mapped axis or axes across which devices must agree. `shard_map` needs none,
            unless `check_vma=False`.
        **rule: The fields of `ScaleRule`.
    """
    if max_norm is not None and not isinstance(max_norm, jax.core.Tracer):
        max_norm = scale_rule.as_max_norm(max_norm)
    axis_names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    scaler = Scaler(scale_rule.from_keywords(rule), max_norm, () if axis_name is None else axis_names)
    return _link(scaler) if inner is None else _wrapper(scaler, handoff.as_inner(inner))


def static_scale(
    scale: float, inner: Any = None, *, max_norm: Any = None, axis_name: Hashable = None
) -> optax.GradientTransformationExtraArgs:
    """`dynamic_scale` with a scale that never moves. Steps that overflow are still skipped."""
    scale = scale_rule.as_scale("scale", scale)
    return dynamic_scale(inner, max_norm=max_norm, axis_name=axis_name, init_scale=scale, dynamic=False)


def _checked_norm(scaler: Scaler, grads: Any) -> jax.Array | None:
    """The gradients' norm, if `apply_gradients` has checked them already."""
    if isinstance(handoff.message.get(), handoff.Probe):
        raise handoff.Found(scaler, grads)
    norm = handoff.current_step().norm
    if norm is None:
        nesting.check_unmasked(grads)
    return norm


def _unscaled(scaler: Scaler, grads: Any, scale: jax.Array, norm: jax.Array, step: handoff.Step) -> Any:
    """Unscales finite gradients, and offers to leave that to an fpmix optimizer."""
    unscaled = scaler.unscale(grads, scale, norm)
    step.offer_unscaling(unscaled, grads, GradientCheck(scale, scaler.clip_factor(norm), jnp.bool(False), norm))
    return unscaled


def _link(scaler: Scaler) -> optax.GradientTransformationExtraArgs:
    warned = False

    def init(params: Any) -> ScalerState:
        return as_arrays(scale_rule.initial_state(scaler.rule))

    def update(grads: Any, state: ScalerState, params: Any = None, **extra_args: Any) -> tuple[Any, ScalerState]:
        nonlocal warned
        if (norm := _checked_norm(scaler, grads)) is not None:
            return _unscaled(scaler, grads, state.loss_scale, norm, handoff.current_step()), state
        if not warned:
            warned = True
            warnings.warn(_INEXACT_SKIP, stacklevel=2)
        new = scaler.check(grads, state)
        grads = scaler.unscale(grads, state.loss_scale, new.grad_norm)
        return jax.tree.map(lambda g: jnp.where(new.found_inf, 0, g) if _trees.is_inexact(g) else g, grads), new

    return optax.GradientTransformationExtraArgs(init, update)


def _wrapper(scaler: Scaler, inner: optax.GradientTransformationExtraArgs) -> Any:
    def init(params: Any) -> ScaledState:
        return ScaledState(as_arrays(scale_rule.initial_state(scaler.rule)), inner.init(params))

    def update(grads: Any, state: ScaledState, params: Any = None, **extra_args: Any) -> tuple[Any, ScaledState]:
        def step(norm: jax.Array, old: Any = state.inner_state) -> tuple[Any, Any]:
            message = handoff.current_step()
            unscaled = _unscaled(scaler, grads, state.scaler.loss_scale, norm, message)
            updates, inner_state = handoff.update(inner, message, unscaled, old, params, **extra_args)
            return updates, _trees.cast_like(inner_state, old)

        if (norm := _checked_norm(scaler, grads)) is not None:
            updates, inner_state = step(norm)
            return updates, state._replace(inner_state=inner_state)

        def skipped() -> tuple[Any, Any]:
            updates, _ = jax.eval_shape(step, new.grad_norm)
            return jax.tree.map(_no_change, updates), state.inner_state

        nesting.check_downstream(scaler, state, params)
        new = scaler.check(grads, scaler_state(state))
        updates, inner_state = unless(
            new.found_inf, lambda old: step(new.grad_norm, old[1]), skipped, (grads, state.inner_state)
        )
        return updates, ScaledState(new, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _no_change(like: jax.ShapeDtypeStruct) -> Any:
    if like.dtype == jax.float0:
        return np.zeros(like.shape, like.dtype)
    # Adding -0.0 keeps every bit. Adding +0.0 would turn a weight of -0.0 into +0.0.
    zeros = jnp.zeros(like.shape, like.dtype, out_sharding=like.sharding)
    if varying := like.manual_axis_type and tuple(like.manual_axis_type.varying):
        zeros = jax.lax.pcast(zeros, varying, to="varying")
    return -zeros if _trees.is_inexact(zeros) else zeros
