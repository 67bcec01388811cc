"""The Adam kernel for JAX."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fpmix import _trees
from fpmix._ops import native, partitioned
from fpmix._ops.scaling import group_by_axes
from fpmix_kernels.backend import Work
from fpmix_kernels.moments import Item, Moments, Verdict, as_rows
from fpmix_kernels.portable import adam as portable

Stepped = tuple[jax.Array, Moments]


def step(items: Sequence[Item], verdict: Verdict, seed: jax.Array, backend: str | None = None) -> list[Stepped]:
    """Each item's new weight and moments. The items share their settings and their count of steps."""
    on_host = [item for item in items if _trees.is_on_host(item.moments.v)]
    numbers = {item.number for item in on_host}
    on_device = [item for item in items if item.number not in numbers]
    results = dict(zip([item.number for item in on_device], _step(on_device, verdict, seed, backend), strict=True))
    last: dict[int, Stepped] = {}
    for item in on_host:
        # One at a time, or XLA would bring them all to the device at once.
        moments, last = jax.lax.optimization_barrier((item.moments, last))
        fetched = item._replace(moments=jax.device_put(moments, jax.memory.Space.Device))
        weight, moments = _step([fetched], verdict, seed, backend)[0]
        results |= last
        last = {item.number: (weight, jax.device_put(moments, jax.memory.Space.Host))}
    results |= last
    return [results[item.number] for item in items]


def _step(items: Sequence[Item], verdict: Verdict, seed: jax.Array, backend: str | None) -> list[Stepped]:
    per_shard = partitioned.applies([x for item in items for x in (item.weight, item.grad)])
    items = [item._replace(first=_first_element(item)) for item in items]
    if native.choose(backend, Work("adam"), per_shard=per_shard).name == "portable":
        return [portable.step(jnp, item, verdict, seed) for item in items]
    results: dict[int, Stepped] = {}
    for members in group_by_axes([item.weight for item in items], native.varying_axes).values():
        if chosen := [items[i] for i in members]:
            labels = tuple((x.flags, x.number) for x in chosen)
            scalars = chosen[0].settings, chosen[0].steps_taken, *verdict[:3], seed
            grads = [x.grad for x in chosen]
            state = [(x.weight, x.moments.v, x.moments.m, *x.moments[2:]) for x in chosen]
            if per_shard:
                kernels = [functools.partial(_one, label) for label in labels]
                state = [partitioned.adam(k, scalars, *each) for k, *each in zip(kernels, grads, state, strict=True)]
            else:
                state = _native(labels, scalars, [x.first for x in chosen], grads, state)
            for i, (weight, v, m, *scales) in zip(members, state, strict=True):
                results[i] = weight, Moments(m, v, *scales)
    return [results[i] for i in range(len(items))]


def _first_element(item: Item) -> jax.Array | None:
    """Devices with the same gradient hold copies, which must be rounded alike."""
    axes = native.varying_axes(item.weight) & native.varying_axes(item.grad)
    order = jax.sharding.get_abstract_mesh().axis_names
    return partitioned.first_element(tuple(a for a in order if a in axes), item.weight) if axes else None


def _one(label: tuple[int, int], scalars: Any, first: Any, grad: Any, state: Any) -> Any:
    return _native((label,), scalars, [first], [grad], [state])[0]


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _native(labels: Any, scalars: Any, firsts: Any, grads: Any, state: Any) -> Any:
    """`labels` has each parameter's flags and number."""
    layout = [
        (*as_rows(x[0].shape, getattr(x[-1], "shape", None)), *label) for x, label in zip(state, labels, strict=True)
    ]
    firsts = jnp.array([0 if first is None else first for first in firsts], jnp.int32)
    arrays, structure = jax.tree.flatten(state)
    inputs = *scalars, firsts, *grads
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
    call = native.call("adam", results, aliases={len(inputs) + i: i for i in range(len(arrays))})
    return jax.tree.unflatten(structure, call(*inputs, *arrays, layout=np.array(layout, np.int64).ravel()))
