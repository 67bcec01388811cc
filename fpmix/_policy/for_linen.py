"""`wrap` for linen modules."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.core import lift
from flax.linen.transforms import lift_transform

from fpmix import _trees
from fpmix._policy import subclass
from fpmix._policy.call import call, path_name
from fpmix_core.policy.explanation import Untouched
from fpmix_core.policy.policy import Policy
from fpmix_core.policy.rules import check_rules
from fpmix_kernels.backends.portable.scaling import widened
from fpmix_kernels.pickling import pickled_as


def wrap(module: nn.Module, policy: Policy) -> nn.Module:
    # A plain copy keeps the name and scope that a submodule was given when it was constructed.
    wrapped: nn.Module = object.__new__(_wrapped_type(subclass.unwrapped_type(module), policy))
    vars(wrapped).update(vars(module), _state=copy.copy(module._state))
    return wrapped


@pickled_as("fpmix._wrapped_linen_type")
@functools.cache
def _wrapped_type(base: Any, policy: Policy) -> type:
    warned: set[Untouched] = set()

    def run(module: nn.Module, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if module.scope is None:
            return method(module, *args, **kwargs)

        def under_policy(clone: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            # The clone's methods call each other as written, inside this one trace.
            object.__setattr__(clone, "__class__", base)
            return method(clone, *args, **kwargs)

        lifted = functools.partial(_lifted, policy, warned, module.scope.path, module.is_initializing())
        return lift_transform(lifted, under_policy)(module, *args, **kwargs)

    def with_routed_method(kwargs: dict[str, Any]) -> dict[str, Any]:
        """`method=Model.encode` or a lambda would go around the overrides."""
        method = kwargs.get("method")
        if not callable(method):
            return kwargs
        if isinstance(getattr(method, "__self__", None), nn.Module):
            method = method.__func__
        return {**kwargs, "method": subclass.routed(method, run)}

    @nn.nowrap
    def apply(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return base.apply(self, *args, **with_routed_method(kwargs))

    @nn.nowrap
    def init_with_output(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        output, variables = base.init_with_output(self, *args, **with_routed_method(kwargs))
        check_rules(policy.rules, [path_name(k) for k, _ in jax.tree.leaves_with_path(variables.get("params"))])
        return output, variables

    methods = subclass.own_methods(base, nn.Module)
    members = {name: subclass.routed(m, run) for name, m in methods.items() if not hasattr(m, "nowrap")}
    members |= {"apply": apply, "init_with_output": init_with_output}
    return subclass.subclass(base, policy, members, _wrapped_type)


def _lifted(
    policy: Policy, warned: set[Untouched], root: tuple[str, ...], initializing: bool, method: Callable[..., Any]
) -> Callable[..., Any]:
    """Flax's lifted transform: runs `method(scopes, ...)` as a pure function of its parameters."""

    def inner(scope_fn: Any, repack_fn: Any, groups: Any, rngs: Any, /, *args: Any, **kwargs: Any) -> Any:
        params, others = groups
        weights, structure = jax.tree.flatten(params)

        def pure(*weights: Any) -> tuple[Any, Any]:
            scopes = scope_fn((jax.tree.unflatten(structure, weights), others), rngs)
            return method(scopes, *args, **kwargs), repack_fn(scopes)

        if initializing:
            # As written, so that the initial values are those of the plain model.
            output, (new_params, new_others) = pure(*(widened(jnp, w) for w in weights))
            output, new_params = policy.cast_to_output(output), policy.cast_to_param(new_params)
        else:
            numbered = scope_fn((jax.tree.unflatten(structure, range(len(weights))), others), rngs)
            output, (new_params, new_others) = call(policy, pure, weights, _names(numbered, root), warned)
        # If parameters are mutable they come back widened.
        stored = {keys: leaf for keys, leaf in jax.tree.leaves_with_path(params)}
        new_params = jax.tree.map_with_path(lambda k, x: _trees.cast_like(x, stored.get(k, x)), new_params)
        return output, (new_params, new_others)

    return lift.pack(inner, ("params", True), ("params", True), (True,), enable_kwargs=True)


def _names(scopes: Any, root: tuple[str, ...]) -> list[tuple[str]]:
    """The paths, from the wrapped module, of parameters that have been replaced by their numbers."""
    names = {}
    for scope in jax.tree.leaves(scopes):
        # A module shared with the outside has a scope of its own, and keeps its full path.
        prefix = scope.path[len(root) :] if scope.path[: len(root)] == root else scope.path
        for keys, number in jax.tree.leaves_with_path(scope.variables().get("params")):
            names[number] = ("/".join((*prefix, path_name(keys))),)
    return [names[number] for number in range(len(names))]
