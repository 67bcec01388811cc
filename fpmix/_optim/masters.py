"""`with_policy`: float32 master weights for any optax transform."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from fpmix import _trees
from fpmix._state import handoff
from fpmix_core.policy.policy import Policy
from fpmix_core.policy.precision import DTYPE_NAMES
from fpmix_core.policy.recipe import Recipe
from fpmix_kernels.backends.portable.scaling import widened
from fpmix_kernels.pickling import pickled_as


@pickled_as("fpmix._MasterState")
class MasterState(NamedTuple):
    """The state of `with_policy`. A master is `None` where the weight serves as its own."""

    masters: Any
    inner_state: optax.OptState


def with_policy(inner: Any, policy: Policy | Recipe | str) -> optax.GradientTransformationExtraArgs:
    """Runs `inner` on float32 masters of half-precision weights.

    Its updates land each weight on its master, rounded to `policy.param` or, if that is `None`, to
    the weight's own type. Call `init` before `policy.cast_to_param` to start the masters at full
    precision. A weight that something else has changed replaces its master.
    """
    inner = handoff.as_inner(inner)
    policy = Policy.parse(policy)

    def stored_dtype(weight: Any) -> Any:
        return jnp.dtype(DTYPE_NAMES[policy.param] if policy.param else weight.dtype)

    def new_master(weight: Any) -> jax.Array | None:
        if _trees.is_float(weight) and min(stored_dtype(weight).itemsize, weight.dtype.itemsize) < 4:
            # A copy even of float32, since one buffer cannot be donated twice.
            return jnp.array(weight, jnp.float32)
        return None

    def current(weight: Any, master: Any) -> Any:
        if master is None:
            return weight
        dtype = stored_dtype(weight)
        return jnp.where(master.astype(dtype) == weight.astype(dtype), master, weight.astype(jnp.float32))

    def stepped(value: Any, master: Any, update: Any) -> Any:
        return None if master is None else value + update.astype(jnp.float32)

    def landing(weight: Any, master: Any, update: Any) -> Any:
        if master is None:
            return update
        return master.astype(stored_dtype(weight)).astype(jnp.float32) - weight.astype(jnp.float32)

    def init(params: Any) -> MasterState:
        masters = jax.tree.map(new_master, params)
        return MasterState(masters, inner.init(jax.tree.map(current, params, masters)))

    def update(grads: Any, state: MasterState, params: Any = None, **extra_args: Any) -> tuple[Any, MasterState]:
        if params is None:
            raise ValueError("with_policy needs the weights: call tx.update(grads, opt_state, params).")
        values = jax.tree.map(current, params, state.masters)
        # A probe follows the very arrays that it was given, to see that nothing alters them.
        if not isinstance(handoff.message.get(), handoff.Probe):
            grads = jax.tree.map(lambda g: widened(jnp, g) if _trees.is_float(g) else g, grads)
        updates, inner_state = inner.update(grads, state.inner_state, values, **extra_args)
        masters = jax.tree.map(stepped, values, state.masters, updates)
        return jax.tree.map(landing, params, masters, updates), MasterState(masters, inner_state)

    return optax.GradientTransformationExtraArgs(init, update)
