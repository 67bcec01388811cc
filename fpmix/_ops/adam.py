"""The Adam kernel for JAX."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fpmix import _trees
from fpmix._backends import ffi
from fpmix._backends.native import Target
from fpmix._ops import partitioned
from fpmix._ops.primitive import Batch, Function, Operation, mapped
from fpmix._ops.scaling import group_by_axes
from fpmix._ops.varying import varying_axes
from fpmix_kernels.backends.portable import adam as portable
from fpmix_kernels.backends.selection import Request, Work, request_for
from fpmix_kernels.moments import GradientCheck, Item, Moments, as_rows

Stepped = tuple[jax.Array, Moments]


def step(items: Sequence[Item], verdict: GradientCheck, seed: jax.Array, backend: str | None = None) -> list[Stepped]:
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


def _step(items: Sequence[Item], verdict: GradientCheck, seed: jax.Array, backend: str | None) -> list[Stepped]:
    results: dict[int, Stepped] = {}
    for members in group_by_axes([item.weight for item in items], varying_axes).values():
        if chosen := [items[i] for i in members]:
            scalars = chosen[0].settings, chosen[0].steps_taken, *verdict[:3], seed
            state = [(x.weight, x.moments.v, x.moments.m, *x.moments[2:]) for x in chosen]
            arrays, structure = jax.tree.flatten(
                (scalars, [_first_element(x) for x in chosen], [x.grad for x in chosen], state)
            )
            adam = _Adam(request_for(backend), tuple((x.flags, x.number) for x in chosen), structure)
            state = jax.tree.unflatten(jax.tree.structure(state), adam(*arrays))
            for i, (weight, v, m, *scales) in zip(members, state, strict=True):
                results[i] = weight, Moments(m, v, *scales)
    return [results[i] for i in range(len(items))]


def _first_element(item: Item) -> jax.Array | None:
    """Devices with the same gradient hold copies, which must be rounded alike."""
    axes = varying_axes(item.weight) & varying_axes(item.grad)
    order = jax.sharding.get_abstract_mesh().axis_names
    return partitioned.first_element(tuple(a for a in order if a in axes), item.weight) if axes else None


@dataclasses.dataclass(frozen=True)
class _Adam(Operation):
    """Takes the leaves of `(scalars, firsts, grads, state)`, and returns those of the new state.

    A parameter's state is its weight, v, m and their two scales.
    """

    request: Request
    labels: tuple[tuple[int, int], ...]
    """Each parameter's flags and number."""
    structure: Any

    def portable(self, *arrays: Any) -> list[Any]:
        (settings, steps_taken, scale, factor, found_inf, seed), *each = jax.tree.unflatten(self.structure, arrays)
        verdict, results = GradientCheck(scale, factor, found_inf, norm=None), []
        for (flags, number), first, grad, (weight, v, m, *scales) in zip(self.labels, *each, strict=True):
            item = Item(weight, grad, Moments(m, v, *scales), settings, steps_taken, flags, number, first)
            weight, moments = portable.step(jnp, item, verdict, seed)
            results.append((weight, moments.v, moments.m, *moments[2:]))
        return jax.tree.leaves(results)

    def outline(self, *arrays: Any) -> list[Any]:
        return jax.tree.leaves(jax.tree.unflatten(self.structure, arrays)[-1])

    def compiled_for(self, target: Target, batch: Batch) -> Function:
        def native(*arrays: Any) -> list[Any]:
            scalars, firsts, grads, state = jax.tree.unflatten(self.structure, arrays)
            if not target.follows_rules:
                return jax.tree.leaves(_native(target.platform, self.labels, scalars, firsts, grads, state))
            kernels = [functools.partial(_one, target.platform, label) for label in self.labels]
            return jax.tree.leaves(
                [partitioned.adam(k, scalars, *each) for k, *each in zip(kernels, grads, state, strict=True)]
            )

        is_native = target.choose(self.request, Work("adam"), has_rule=True).name == "native"
        return mapped(native if is_native else self.portable, batch)


def _one(platform: str, label: tuple[int, int], scalars: Any, first: Any, grad: Any, state: Any) -> Any:
    return _native(platform, (label,), scalars, [first], [grad], [state])[0]


def _native(platform: str, labels: Any, scalars: Any, firsts: Any, grads: Any, state: Any) -> Any:
    layout = [
        (*as_rows(x[0].shape, getattr(x[-1], "shape", None)), *label) for x, label in zip(state, labels, strict=True)
    ]
    firsts = jnp.array([0 if first is None else first for first in firsts], jnp.int32)
    arrays, structure = jax.tree.flatten(state)
    inputs = *scalars, firsts, *grads
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
    call = ffi.call(platform, "adam", results, aliases={len(inputs) + i: i for i in range(len(arrays))})
    return jax.tree.unflatten(structure, call(*inputs, *arrays, layout=np.array(layout, np.int64).ravel()))
