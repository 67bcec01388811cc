"""`apply_gradients`: one optimizer step, skipped whole on overflow."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fpmix import _trees
from fpmix._scaling import nesting
from fpmix._scaling.state import scaler_state
from fpmix._state import handoff
from fpmix._state.adam import AdamState
from fpmix._state.scaler import unless
from fpmix_kernels.scale_rule import ScalerState


def apply_gradients(tx: Any, grads: Any, opt_state: Any, params: Any, **extra_args: Any) -> tuple[Any, Any]:
    """Runs `tx.update` and adds the updates to `params`. Returns `(params, opt_state)`, dtypes kept.

    If `tx` has a loss scaler and the gradients overflow, only the scaler's state changes.
    `extra_args` go to `tx.update`.
    """
    handoff.check_transform(tx, "tx")

    probe, old = handoff.Probe(grads), (params, opt_state)

    def step(old: tuple[Any, Any], norm: Any = None) -> tuple[Any, Any]:
        params, opt_state = old
        message = handoff.Step(norm, probe.reductions)
        updates, state = handoff.update(tx, message, probe.grads, opt_state, params, **extra_args)
        new_params = jax.tree.map(functools.partial(_add, message), params, updates, is_leaf=lambda x: x is None)
        return new_params, _trees.cast_like(state, opt_state)

    if not _trees.find(opt_state, ScalerState):
        new_params, new_state = step(old)
        return new_params, with_sums_emptied(new_state)
    state = scaler_state(opt_state)
    scaler = nesting.find_scaler(tx, probe, opt_state, params, extra_args)
    nesting.check_downstream(scaler, opt_state, params, probe.reductions)
    state = scaler.check(probe.grads, state)
    # With the addition inside the branch, XLA updates each weight in place and keeps no updates.
    new_params, new_state = unless(state.found_inf, lambda old: step(old, state.grad_norm), lambda: old, old)
    return new_params, _trees.replace(new_state, ScalerState, state)


def steps_taken(opt_state: Any) -> Any:
    """1 if the step that gave `opt_state` was applied, 0 if it was skipped."""
    if not _trees.find(opt_state, ScalerState):
        return 1
    return jnp.where(scaler_state(opt_state).found_inf, 0, 1)


def with_sums_emptied(opt_state: Any) -> Any:
    """optax empties a sum by multiplying it by zero. A NaN would stay, and fpmix's Adam would skip for good."""

    def emptied(state: Any) -> Any:
        if not (isinstance(state, optax.MultiStepsState) and _trees.find(state, AdamState)):
            return state
        if any(map(_trees.is_on_host, jax.tree.leaves(state.acc_grads))):
            return state  # What offloaded it has emptied it.
        return state._replace(acc_grads=jax.tree.map(lambda x: jnp.where(state.mini_step == 0, 0, x), state.acc_grads))

    return jax.tree.map(emptied, opt_state, is_leaf=lambda x: isinstance(x, optax.MultiStepsState))


def _add(step: handoff.Step, param: Any, update: Any) -> Any:
    if param is None or update is None or jax.typeof(update).dtype == jax.float0:
        return param
    if (new := step.new_weight(update, param)) is not None:
        return new
    with jax.numpy_dtype_promotion("standard"):
        return jnp.asarray(param + update).astype(jax.typeof(param).dtype)
