"""`audit`: one step in float32, with each product measured."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from fpmix import _trees
from fpmix._audit import nonfinite
from fpmix._audit.observer import Observer
from fpmix._policy import kinds
from fpmix._policy.interpreter import observing
from fpmix._policy.wrap import wrap
from fpmix._trees import PyTree
from fpmix_core.audit.advice import Margins, advise
from fpmix_core.audit.records import Records
from fpmix_core.audit.report import Audit
from fpmix_core.policy.policy import Policy
from fpmix_core.policy.recipe import Recipe
from fpmix_kernels.backends.portable.scaling import widened


def audit(
    loss_fn: Callable[..., jax.Array],
    params: PyTree,
    /,
    *inputs: object,
    target: Policy | Recipe | str = "fp8",
    threshold: float = 20.0,
    headroom: float = 4.0,
) -> Audit:
    """Runs `loss_fn(params, *inputs)` and its gradient in float32, and measures what `target` would do.

    Args:
        threshold: A product needs more precision if one of its arrays has fewer decibels of signal to noise.
        headroom: In fp16 it also does if a value that many times larger would overflow.
    """
    policy, margins, records = Policy.parse(target), Margins.checked(threshold, headroom), Records()
    if kinds.is_linen(loss_fn) or kinds.is_nnx(loss_fn):
        raise TypeError("audit takes a loss function of (params, *inputs), not the model.")
    # Its output stays float32 whatever the target's is.
    watched = wrap(loss_fn, Policy(policy.compute, activations=policy.activations, rules=policy.rules))
    count = sum(hasattr(x, "shape") for x in jax.tree.leaves(params))

    def step(function: Callable[..., object], differentiate: bool, *arrays: jax.Array) -> tuple[jax.Array, PyTree]:
        """The loss, and the parameters' gradients if they are asked for."""
        flat, _ = _trees.of_arrays(function, (params, *inputs), {})
        weights = {i: widened(jnp, x) for i, x in enumerate(arrays[:count]) if _trees.is_float(x)}

        def loss(weights: dict[int, jax.Array]) -> jax.Array:
            return _scalar(flat(*(weights.get(i, x) for i, x in enumerate(arrays))))

        return jax.value_and_grad(loss)(weights) if differentiate else (loss(weights), None)

    def measured(*arrays: jax.Array) -> tuple[jax.Array, jax.Array]:
        loss, grads = step(watched, True, *arrays)
        return loss, jnp.array([jnp.isfinite(grad).all() for grad in jax.tree.leaves(grads)]).all()

    _, arrays = _trees.of_arrays(loss_fn, (params, *inputs), {})
    with observing(Observer(records)):
        loss, finite = jax.device_get(jax.jit(measured)(*arrays))
    jax.effects_barrier()
    culprit = None
    if not (finite and math.isfinite(loss) and records.are_finite()):
        culprit = nonfinite.given(params, inputs) or nonfinite.first(functools.partial(step, loss_fn), arrays)
    return advise(records, policy, margins, float(loss), culprit)


def _scalar(loss: object) -> jax.Array:
    if not _trees.is_float(loss) or loss.size != 1:
        raise TypeError("loss_fn must return one float scalar. Take its mean, and leave out any other results.")
    return loss.reshape(())
