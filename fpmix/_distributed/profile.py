"""`plan` for JAX: evaluates one step abstractly, and asks the planner."""

import collections
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from fpmix import _trees
from fpmix._distributed import models, recompute
from fpmix._policy import kinds
from fpmix._trees import PyTree
from fpmix_core.planning.plan import Plan, solve
from fpmix_core.planning.profile import Parameter, Profile
from fpmix_core.planning.settings import Settings
from fpmix_kernels import moments


def plan(
    model: object,
    /,
    *inputs: PyTree,
    memory_budget: float,
    world_size: int,
    kwargs: Mapping[str, PyTree] | None = None,
    **settings: object,
) -> Plan:
    """Chooses how to shard and offload a model so that training fits `memory_budget` bytes on each device.

    Nothing is allocated, and any array may be a `jax.ShapeDtypeStruct`. The manual's "Many devices" lists
    the `settings`.

    Args:
        inputs, kwargs: What the model is called with, for one device's batch. For a function they start with
            its parameters. For a linen module they are those of `apply`, and the variables may be left out.
    """
    chosen = Settings.of({"memory_budget": memory_budget, "world_size": world_size, **settings})
    function, kwargs = models.as_function(model, chosen), dict(kwargs or {})
    if kinds.is_nnx(model):
        from flax import nnx

        inputs = (nnx.state(model), *inputs)
    elif kinds.is_linen(model) and not _trees.starts_with_variables(inputs):
        for_init = {name: x for name, x in kwargs.items() if name != "rngs"}
        init, arrays = _trees.of_arrays(
            lambda *args, **kwargs: model.init(jax.random.key(0), *args, **kwargs), inputs, for_init
        )
        inputs = (jax.eval_shape(init, *arrays), *inputs)
    if not inputs:
        raise TypeError("a function is planned with its parameters: plan(function, params, *inputs, ...).")
    return solve(_profile(function, inputs, kwargs), chosen)


def _profile(function: Callable[..., PyTree], inputs: Sequence[PyTree], kwargs: Mapping[str, PyTree]) -> Profile:
    flat, arrays = _trees.of_arrays(function, inputs, kwargs)
    # The arrays of the first input come first, and its floats are the weights.
    first_input = sum(hasattr(leaf, "shape") for leaf in jax.tree.leaves(inputs[0]))
    positions = [i for i in range(first_input) if _trees.is_float(arrays[i])]
    parameters = [
        Parameter(name, tuple(x.shape), True, moments.is_large(x.shape), _prefixes(name))
        for name, x in models.named(inputs[0]).items()
    ]
    order = _order_of_use(jax.make_jaxpr(flat)(*arrays).jaxpr, positions)
    activations = _activation_bytes(flat, arrays, positions, first_input)
    return Profile("jax", tuple(parameters[number] for number in order), activations)


def _activation_bytes(
    flat: Callable[..., PyTree], arrays: Sequence[jax.Array], weight_positions: list[int], first_input: int
) -> int:
    """What backward keeps of a forward pass that runs as a sharded one does."""
    gathers = {i: jax.numpy.asarray for i in weight_positions if moments.is_large(arrays[i].shape)}

    def kept(*arrays: jax.Array) -> list[jax.Array]:
        def of_weights(weights: dict[int, jax.Array]) -> list[jax.Array]:
            output = recompute.run(flat, [weights.get(i, x) for i, x in enumerate(arrays)], gathers, first_input)
            return [leaf for leaf in jax.tree.leaves(output) if _trees.is_float(leaf)]

        results, backward = jax.vjp(of_weights, {i: arrays[i] for i in weight_positions})
        return results + _read_by(backward, results)

    saved = collections.Counter((x.shape, x.dtype) for x in jax.eval_shape(kept, *arrays))
    # Backward keeps each weight too, which the plan counts itself.
    saved -= collections.Counter((arrays[i].shape, arrays[i].dtype) for i in weight_positions)
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in saved.elements())


def _read_by(backward: Callable[..., PyTree], results: list[jax.Array]) -> list[jax.Array]:
    """Of the arrays that `jax.vjp` holds, those that `backward` reads. A compiled program keeps no others.

    The rest are not few: a barrier holds all of its operands, among them each cast that a product might have used.
    """
    held = jax.tree.leaves(backward)
    jaxpr = jax.make_jaxpr(lambda backward, cotangents: backward(cotangents))(backward, results).jaxpr
    _, is_read = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return list(itertools.compress(held, is_read))


def _prefixes(name: str) -> tuple[str, ...]:
    """Any leaf can be gathered on its own, so a path counts as the innermost of its own modules."""
    return tuple(itertools.accumulate(name.split("/"), "{}/{}".format))


def _order_of_use(jaxpr: core.Jaxpr, positions: list[int]) -> list[int]:
    """The numbers of the inputs at `positions`, in the order in which they first meet another input."""
    made_of = {jaxpr.invars[position]: {number} for number, position in enumerate(positions)}
    data = set(jaxpr.invars) - set(made_of)
    order: list[int] = []
    for eqn in jaxpr.eqns:
        operands = [v for v in eqn.invars if isinstance(v, core.Var)]
        numbers = set().union(*(made_of.get(v, ()) for v in operands))
        if data.isdisjoint(operands):
            made_of |= dict.fromkeys(eqn.outvars, numbers)
        else:
            data.update(eqn.outvars)
            order += sorted(numbers)
    # Those that meet none come last.
    return list(dict.fromkeys([*order, *range(len(positions))]))
