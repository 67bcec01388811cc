"""Keeps one non-finite microbatch from staying in `optax.MultiSteps`."""

import jax
import jax.numpy as jnp
import optax

from fpmix import _trees
from fpmix._state.optimizers import FusedState
from fpmix._trees import PyTree, TreeT


def with_sums_emptied(opt_state: TreeT) -> TreeT:
    """optax empties a sum by multiplying it by zero. A NaN would stay, and a fused optimizer would skip for good."""

    def emptied(state: PyTree) -> PyTree:
        if not (isinstance(state, optax.MultiStepsState) and _trees.find(state, FusedState)):
            return state
        if any(map(_trees.is_on_host, jax.tree.leaves(state.acc_grads))):
            return state  # What offloaded it has emptied it.
        sums = jax.tree.map(lambda x: jnp.where(state.mini_step == 0, 0, x), state.acc_grads)
        return state._replace(acc_grads=sums)

    return jax.tree.map(emptied, opt_state, is_leaf=lambda x: isinstance(x, optax.MultiStepsState))
