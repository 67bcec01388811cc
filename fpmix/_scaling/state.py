"""Finds, saves and restores the scaler inside an optimizer's state."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from fpmix import _trees
from fpmix._trees import PyTree, TreeT
from fpmix_core.scaling import scaler_dict
from fpmix_kernels.scale_rule import STATE_DTYPES, ScalerState, ScaleRule


def as_arrays(state: ScalerState) -> ScalerState:
    return ScalerState(*map(jnp.asarray, state, STATE_DTYPES))


def scaler_state(opt_state: PyTree) -> ScalerState:
    """The one `ScalerState` in an optax state, a `TrainState` or an NNX optimizer, however nested."""
    # An NNX optimizer keeps each array in a variable of its own.
    return ScalerState(*jax.tree.leaves(_only_scaler(opt_state)))


def metrics(opt_state: PyTree) -> dict[str, jax.Array]:
    """The scale, the last gradient norm, and the skips in all and in a row, for a logger. It works under `jit`."""
    state = scaler_state(opt_state)
    return {name: getattr(state, name) for name in scaler_dict.METRICS}


def scaler_to_dict(opt_state: PyTree, rule: ScaleRule) -> dict[str, Any]:
    """The scaler as a dict of plain values, which torch's scalers load as a `state_dict`.

    `rule` holds the settings that `dynamic_scale` was given; its state does not.
    """
    if not isinstance(rule, ScaleRule):
        raise TypeError(f"rule must be a ScaleRule with dynamic_scale's settings, not {rule!r}.")
    return scaler_dict.to_dict(scaler_state(opt_state), rule)


def scaler_from_dict(opt_state: TreeT, saved: Mapping[str, object]) -> TreeT:
    """A copy of `opt_state` whose scaler has the saved scale and counters.

    The settings stay those of the transform: give `dynamic_scale` the ones in `saved`.
    """
    node = _only_scaler(opt_state)
    # A dict of torch's own has no hysteresis, so that tracker stays as it is.
    hysteresis = max(1, int(scaler_state(node).hysteresis_tracker))
    values, _ = scaler_dict.from_dict(saved, ScaleRule(hysteresis=hysteresis))
    leaves = [
        jax.device_put(new, old.sharding) if getattr(old, "committed", False) else new
        for new, old in zip(as_arrays(values), jax.tree.leaves(node), strict=True)
    ]
    return _trees.replace(opt_state, ScalerState, jax.tree.unflatten(jax.tree.structure(node), leaves))


def _only_scaler(opt_state: PyTree) -> ScalerState:
    found = _trees.find(opt_state, ScalerState)
    if not found:
        raise ValueError(
            "opt_state holds no loss scaler. Pass the state of a transform that has one:\n"
            "    tx = optax.chain(fpmix.dynamic_scale(), optax.adamw(3e-4))\n"
            "    opt_state = tx.init(params)"
        )
    if len(found) > 1:
        raise ValueError(
            f"opt_state holds {len(found)} loss scalers, but one loss has one scale. Give each loss an "
            "optimizer of its own, with a single scaler ahead of everything else:\n"
            "    tx = optax.chain(fpmix.dynamic_scale(), optax.partition(...))"
        )
    return found[0]
