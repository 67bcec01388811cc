"""`wrap` for linen modules."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from fpmix import _trees
from fpmix._compat import linen as internals
from fpmix._compat.classes import change_class
from fpmix._policy import subclass
from fpmix._policy.call import call, path_name
from fpmix._policy.subclass import Method
from fpmix._trees import PyTree
from fpmix_core.policy.explanation import Untouched
from fpmix_core.policy.policy import Policy
from fpmix_core.policy.rules import check_rules
from fpmix_kernels.backends.portable.scaling import widened
from fpmix_kernels.pickling import pickled_as

# The collection "params", and all the others.
Variables = tuple[PyTree, PyTree]


def wrap(module: nn.Module, policy: Policy) -> nn.Module:
    return internals.copy_as(module, _wrapped_type(subclass.unwrapped_type(module), policy))


@pickled_as("fpmix._wrapped_linen_type")
@functools.cache
def _wrapped_type(base: type[nn.Module], policy: Policy) -> type:
    warned: set[Untouched] = set()

    def run(module: nn.Module, method: Method, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        if module.scope is None:
            return method(module, *args, **kwargs)

        def under_policy(clone: nn.Module, /, *args: object, **kwargs: object) -> object:
            # The clone's methods call each other as written, inside this one trace.
            change_class(clone, base)
            return method(clone, *args, **kwargs)

        transform = _transform(policy, warned, module.scope.path, module.is_initializing())
        return internals.lifted(transform, under_policy)(module, *args, **kwargs)

    def with_routed_method(kwargs: dict[str, object]) -> dict[str, Any]:
        """`method=Model.encode` or a lambda would go around the overrides."""
        method = kwargs.get("method")
        if not callable(method):
            return kwargs
        if inspect.ismethod(method) and isinstance(method.__self__, nn.Module):
            method = method.__func__
        return {**kwargs, "method": subclass.routed(method, run)}

    @nn.nowrap
    def apply(self: nn.Module, /, *args: Any, **kwargs: object) -> object:
        return base.apply(self, *args, **with_routed_method(kwargs))

    @nn.nowrap
    def init_with_output(self: nn.Module, /, *args: Any, **kwargs: object) -> tuple[object, PyTree]:
        output, variables = base.init_with_output(self, *args, **with_routed_method(kwargs))
        check_rules(policy.rules, [path_name(k) for k, _ in jax.tree.leaves_with_path(variables.get("params"))])
        return output, variables

    methods = subclass.own_methods(base, nn.Module)
    members = {name: subclass.routed(m, run) for name, m in methods.items() if not internals.is_nowrap(m)}
    members |= {"apply": apply, "init_with_output": init_with_output}
    return subclass.subclass(base, policy, members, _wrapped_type)


def _transform(policy: Policy, warned: set[Untouched], root: tuple[str, ...], initializing: bool) -> Method:
    """For `internals.lifted`: runs a method under the policy, as a pure function of its parameters."""

    def transform(
        run: Method,
        make_scopes: Callable[[Variables, PyTree], PyTree],
        collect: Callable[[PyTree], Variables],
        variables: Variables,
        rngs: PyTree,
        /,
        *args: object,
        **kwargs: object,
    ) -> tuple[object, Variables]:
        params, others = variables
        weights, structure = jax.tree.flatten(params)

        def pure(*weights: jax.Array) -> tuple[object, Variables]:
            scopes = make_scopes((jax.tree.unflatten(structure, weights), others), rngs)
            return run(scopes, *args, **kwargs), collect(scopes)

        if initializing:
            # As written, so that the initial values are those of the plain model.
            output, (new_params, new_others) = pure(*(widened(jnp, w) for w in weights))
            output, new_params = policy.cast_to_output(output), policy.cast_to_param(new_params)
        else:
            numbered = make_scopes((jax.tree.unflatten(structure, range(len(weights))), others), rngs)
            output, (new_params, new_others) = call(policy, pure, weights, _names(numbered, root), warned)
        # If parameters are mutable they come back widened.
        stored = dict(jax.tree.leaves_with_path(params))
        new_params = jax.tree.map_with_path(lambda k, x: _trees.cast_like(x, stored.get(k, x)), new_params)
        return output, (new_params, new_others)

    return transform


def _names(scopes: PyTree, root: tuple[str, ...]) -> list[tuple[str]]:
    """The paths, from the wrapped module, of parameters that have been replaced by their numbers."""
    names = {}
    for scope in jax.tree.leaves(scopes):
        # A module shared with the outside has a scope of its own, and keeps its full path.
        prefix = scope.path[len(root) :] if scope.path[: len(root)] == root else scope.path
        for keys, number in jax.tree.leaves_with_path(scope.variables().get("params")):
            names[number] = ("/".join((*prefix, path_name(keys))),)
    return [names[number] for number in range(len(names))]
