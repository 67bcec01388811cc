"""The Adam kernel for JAX."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fpmix._ops import native
from fpmix._ops.scaling import group_by_axes
from fpmix_kernels.backend import Work
from fpmix_kernels.moments import Item, Moments, Verdict, as_rows
from fpmix_kernels.portable import adam as portable

Stepped = tuple[jax.Array, Moments]


def step(items: Sequence[Item], verdict: Verdict, seed: jax.Array, backend: str | None = None) -> list[Stepped]:
    """Each item's new weight and moments. The items share their settings and their count of steps."""
    if native.choose(backend, Work("adam")).name == "portable":
        return [portable.step(jnp, item, verdict, seed) for item in items]
    results: dict[int, Stepped] = {}
    for members in group_by_axes([item.weight for item in items], native.varying_axes).values():
        if chosen := [items[i] for i in members]:
            layout = tuple(
                (*as_rows(x.weight.shape, getattr(x.moments.v_scale, "shape", None)), x.flags, x.number) for x in chosen
            )
            scalars = chosen[0].settings, chosen[0].steps_taken, *verdict[:3], seed
            state = [(x.weight, x.moments.v, x.moments.m, *x.moments[2:]) for x in chosen]
            for i, (weight, v, m, *scales) in zip(
                members, _native(layout, scalars, [x.grad for x in chosen], state), strict=True
            ):
                results[i] = weight, Moments(m, v, *scales)
    return [results[i] for i in range(len(items))]


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _native(layout: Any, scalars: Any, grads: Any, state: Any) -> Any:
    arrays, structure = jax.tree.flatten(state)
    first = len(scalars) + len(grads)
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
    call = native.call("adam", results, aliases={first + i: i for i in range(len(arrays))})
    return jax.tree.unflatten(structure, call(*scalars, *grads, *arrays, layout=np.array(layout, np.int64).ravel()))
