"""Runs a step or skips it, in the form that XLA can do in place."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from fpmix._backends import choice
from fpmix._ops import partitioned
from fpmix._trees import TreeT


def step_or_skip(skip: jax.Array, step: Callable[[TreeT], TreeT], skipped: Callable[[], TreeT], old: TreeT) -> TreeT:
    """`skipped()` if `skip`, else `step(old)`. Only one of them runs. `step` must take `skipped()` for `old` too."""
    if not isinstance(skip, jax.core.Tracer):
        # Outside jit, cond would compile the whole optimizer again at every step.
        return skipped() if skip else step(old)
    if _may_be_sharded_on_gpus() or partitioned.applies([skip, *jax.tree.leaves(old)]):
        # On a GPU, XLA gathers what a cond returns onto every device. A loop of one trip keeps its shards.
        def is_to_do(carry: tuple[jax.Array, TreeT]) -> jax.Array:
            done, _ = carry
            return ~done

        def one_trip(carry: tuple[jax.Array, TreeT]) -> tuple[jax.Array, TreeT]:
            _, values = carry
            return jnp.ones_like(skip), step(values)

        start: tuple[jax.Array, TreeT] = skip, skipped()
        _, new = jax.lax.while_loop(is_to_do, one_trip, start)
        return new
    # The order matters: with the branches the other way round, XLA copies every operand.
    return jax.lax.cond(~skip, lambda: step(old), skipped)


def _may_be_sharded_on_gpus() -> bool:
    """`in_shardings` shards arrays that show no mesh."""
    return choice.platform() == "cuda" and jax.device_count() > 1 and not jax.sharding.get_abstract_mesh().manual_axes
