"""Each kind of model as a function of its parameters, and those parameters by name."""

from collections.abc import Callable
from typing import Any

import jax

from fpmix import _trees
from fpmix._policy import kinds
from fpmix._policy.call import path_name
from fpmix._policy.wrap import policy_of, wrap
from fpmix._trees import KeyPath, PyTree
from fpmix_core.planning.settings import Settings


def as_function(model: object, settings: Settings, fp32_outputs: bool | None = None) -> Callable[..., Any]:
    """`function(params, *inputs)`, under the policy that the model has or that the settings give it."""
    own = policy_of(model)
    if (policy := settings.policy_for(own, fp32_outputs)) and policy != own:
        model = wrap(model, policy)
    if kinds.is_linen(model):
        return model.apply
    if kinds.is_nnx(model):
        from flax import nnx

        graph, _, *rest = nnx.split(model, nnx.Param, ...)
        if jax.tree.leaves(rest):
            raise ValueError(
                "this module has state besides its parameters, whose changes a sharded call would lose. Pass a "
                "function of (params, *inputs) that merges it, and give its layers their keys as inputs."
            )
        return lambda params, /, *args, **kwargs: nnx.merge(graph, params)(*args, **kwargs)
    if isinstance(model, type) or not callable(model) or kinds.is_torch(model):
        raise TypeError(f"model must be a linen or NNX module, or a function of (params, ...), not {model!r}.")
    return model


def named(params: PyTree) -> dict[str, jax.Array]:
    """The floating-point leaves, by the paths that rules use."""
    return {name_of(keys): x for keys, x in jax.tree.leaves_with_path(params) if _trees.is_float(x)}


def name_of(keys: KeyPath) -> str:
    return path_name(keys) or "params"
