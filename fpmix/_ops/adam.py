"""The Adam kernel for JAX."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from fpmix import _trees
from fpmix._backends.bindings.base import Binding, Stepped
from fpmix._backends.bindings.portable import SPECIFICATION
from fpmix._backends.choice import Target
from fpmix._ops import partitioned
from fpmix._ops.primitive import Batch, Function, Operation, mapped
from fpmix._ops.scaling import group_by_axes
from fpmix._ops.varying import varying_axes
from fpmix_kernels.backends.entry import Work
from fpmix_kernels.backends.selection import Request, request_for
from fpmix_kernels.gradient_check import GradientCheck
from fpmix_kernels.moments import Item, Moments

Items = Sequence[Item[jax.Array]]


def step(items: Items, check: GradientCheck[jax.Array], seed: jax.Array, backend: str | None = None) -> list[Stepped]:
    """Each item's new weight and moments. The items share their settings and their count of steps."""
    on_host = [item for item in items if _trees.is_on_host(item.moments.v)]
    numbers = {item.number for item in on_host}
    on_device = [item for item in items if item.number not in numbers]
    results = dict(zip([item.number for item in on_device], _step(on_device, check, seed, backend), strict=True))
    last: dict[int, Stepped] = {}
    for item in on_host:
        # One at a time, or XLA would bring them all to the device at once.
        moments, last = jax.lax.optimization_barrier((item.moments, last))
        fetched = item._replace(moments=jax.device_put(moments, jax.memory.Space.Device))
        weight, moments = _step([fetched], check, seed, backend)[0]
        results |= last
        last = {item.number: (weight, jax.device_put(moments, jax.memory.Space.Host))}
    results |= last
    return [results[item.number] for item in items]


def _step(items: Items, check: GradientCheck[jax.Array], seed: jax.Array, backend: str | None) -> list[Stepped]:
    results: dict[int, Stepped] = {}
    for members in group_by_axes([item.weight for item in items], varying_axes).values():
        if chosen := [items[i] for i in members]:
            shared = _Shared(
                chosen[0].settings, chosen[0].steps_taken, check.scale, check.factor, check.found_inf, seed
            )
            firsts, grads = [_first_element(item) for item in chosen], [item.grad for item in chosen]
            states = [(item.weight, item.moments) for item in chosen]
            arrays, structure = jax.tree.flatten((shared, firsts, grads, states))
            adam = _Adam(request_for(backend), tuple((item.flags, item.number) for item in chosen), structure)
            states = jax.tree.unflatten(jax.tree.structure(states), adam(*arrays))
            results.update(zip(members, states, strict=True))
    return [results[i] for i in range(len(items))]


def _first_element(item: Item[jax.Array]) -> jax.Array | None:
    """Devices with the same gradient hold copies, which must be rounded alike."""
    axes = varying_axes(item.weight) & varying_axes(item.grad)
    order = jax.sharding.get_abstract_mesh().axis_names
    return partitioned.first_element(tuple(a for a in order if a in axes), item.weight) if axes else None


class _Shared(NamedTuple):
    """The arrays that all the parameters of a step share."""

    settings: jax.Array
    steps_taken: jax.Array
    scale: jax.Array
    factor: jax.Array
    found_inf: jax.Array
    seed: jax.Array


# A parameter's flags and number.
_Label = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class _Adam(Operation):
    """Takes the leaves of `(shared, firsts, grads, states)`, and returns those of the new states.

    A parameter's state is its weight and its moments.
    """

    request: Request
    labels: tuple[_Label, ...]
    structure: jax.tree_util.PyTreeDef

    def run(self, binding: Binding, *arrays: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(_call(binding, self.labels, *jax.tree.unflatten(self.structure, arrays)))

    def run_on_shards(self, binding: Binding, *arrays: jax.Array) -> list[jax.Array]:
        shared, _, grads, states = jax.tree.unflatten(self.structure, arrays)
        results = []
        for label, grad, (weight, moments) in zip(self.labels, grads, states, strict=True):
            kernel = functools.partial(_call_for_one, binding, label)
            results.append(partitioned.optimizer_step(kernel, shared, grad, (weight, *moments)))
        return jax.tree.leaves(results)

    def portable(self, *arrays: jax.Array) -> list[jax.Array]:
        return self.run(SPECIFICATION, *arrays)

    def outline(self, *arrays: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(jax.tree.unflatten(self.structure, arrays)[-1])

    def compiled_for(self, target: Target, batch: Batch) -> Function:
        binding = target.binding(self.request, Work("adam"), has_rule=True)
        run = self.run_on_shards if binding.backend.is_opaque and target.follows_rules else self.run
        return mapped(functools.partial(run, binding), batch)


def _call(
    binding: Binding,
    labels: Sequence[_Label],
    shared: _Shared,
    firsts: Sequence[jax.Array | None],
    grads: Sequence[jax.Array],
    states: Sequence[Stepped],
) -> list[Stepped]:
    items = [
        Item(weight, grad, moments, shared.settings, shared.steps_taken, flags, number, first)
        for (flags, number), first, grad, (weight, moments) in zip(labels, firsts, grads, states, strict=True)
    ]
    # A kernel does not read the norm: any clip is in the factor by now.
    check = GradientCheck(shared.scale, shared.factor, shared.found_inf, norm=jnp.float32(jnp.nan))
    return binding.adam(items, check, shared.seed)


def _call_for_one(
    binding: Binding, label: _Label, shared: _Shared, first: jax.Array, grad: jax.Array, state: partitioned.State
) -> partitioned.State:
    weight, m, v, m_scale, v_scale = state
    ((weight, moments),) = _call(binding, [label], shared, [first], [grad], [(weight, Moments(m, v, m_scale, v_scale))])
    return weight, *moments
