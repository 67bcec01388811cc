"""`with_policy`: float32 master weights for any optax transform."""

import jax
import jax.numpy as jnp
import optax

from fpmix import _trees
from fpmix._state import handoff
from fpmix._state.optimizers import MasterState
from fpmix._state.transforms import Transform, with_extra_args
from fpmix._trees import PyTree
from fpmix_core.policy.policy import Policy
from fpmix_core.policy.precision import DTYPE_NAMES
from fpmix_core.policy.recipe import Recipe
from fpmix_kernels.backends.portable.scaling import widened


def with_policy(inner: Transform, policy: Policy | Recipe | str) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` on float32 masters of half-precision weights.

    Its updates land each weight on its master, rounded to `policy.param` or, if that is `None`, to
    the weight's own type. Call `init` before `policy.cast_to_param` to start the masters at full
    precision. A weight that something else has changed replaces its master.
    """
    inner = with_extra_args(inner)
    policy = Policy.parse(policy)

    def stored_dtype(weight: jax.Array) -> jnp.dtype:
        return jnp.dtype(DTYPE_NAMES[policy.param] if policy.param else weight.dtype)

    def new_master(weight: jax.Array) -> jax.Array | None:
        if _trees.is_float(weight) and min(stored_dtype(weight).itemsize, weight.dtype.itemsize) < 4:
            # A copy even of float32, since one buffer cannot be donated twice.
            return jnp.array(weight, jnp.float32)
        return None

    def precise_value(weight: jax.Array, master: jax.Array | None) -> jax.Array:
        """The master, unless something else has changed the weight."""
        if master is None:
            return weight
        dtype = stored_dtype(weight)
        return jnp.where(master.astype(dtype) == weight.astype(dtype), master, weight.astype(jnp.float32))

    def stepped_master(value: jax.Array, master: jax.Array | None, update: jax.Array) -> jax.Array | None:
        return None if master is None else value + update.astype(jnp.float32)

    def update_to_master(weight: jax.Array, master: jax.Array | None, update: jax.Array) -> jax.Array:
        if master is None:
            return update
        return master.astype(stored_dtype(weight)).astype(jnp.float32) - weight.astype(jnp.float32)

    def init(params: PyTree) -> MasterState:
        masters = jax.tree.map(new_master, params)
        return MasterState(masters, inner.init(jax.tree.map(precise_value, params, masters)))

    def update(
        grads: PyTree, state: MasterState, params: PyTree = None, **extra_args: object
    ) -> tuple[PyTree, MasterState]:
        if params is None:
            raise ValueError("with_policy needs the weights: call tx.update(grads, opt_state, params).")
        values = jax.tree.map(precise_value, params, state.masters)
        # The search for the scaler follows the very arrays that it was given, to see that nothing alters them.
        if handoff.current_search() is None:
            grads = jax.tree.map(lambda g: widened(jnp, g) if _trees.is_float(g) else g, grads)
        updates, inner_state = inner.update(grads, state.inner_state, values, **extra_args)
        masters = jax.tree.map(stepped_master, values, state.masters, updates)
        return jax.tree.map(update_to_master, params, masters, updates), MasterState(masters, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)
