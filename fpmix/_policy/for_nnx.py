"""`wrap` for NNX modules."""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from flax import nnx

from fpmix import _trees
from fpmix._policy import subclass
from fpmix._policy.call import call
from fpmix_core.policy.explanation import Untouched
from fpmix_core.policy.policy import Policy
from fpmix_core.policy.rules import check_rules
from fpmix_kernels.pickling import pickled_as


def wrap(module: nnx.Module, policy: Policy) -> nnx.Module:
    """A new module that shares `module`'s variables, and so its ties to other modules."""
    weights = _weights(module)
    check_rules(policy.rules, [name for _, names in weights for name in names])
    wrapped = nnx.clone(module, variables=False, graph=True)
    object.__setattr__(wrapped, "__class__", _wrapped_type(subclass.unwrapped_type(module), policy))
    if policy.param:
        for variable, _ in weights:
            variable.set_raw_value(policy.cast_to_param(variable.get_raw_value()))
    return wrapped


@pickled_as("fpmix._wrapped_nnx_type")
@functools.cache
def _wrapped_type(base: Any, policy: Policy) -> type:
    warned: set[Untouched] = set()

    def run(module: nnx.Module, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        def as_written(copy: nnx.Module, /, *args: Any, **kwargs: Any) -> Any:
            # The copy's methods call each other as written, inside this one trace.
            object.__setattr__(copy, "__class__", base)
            return method(copy, *args, **kwargs)

        return call_with_state(policy, as_written, (module, *args), kwargs, warned)

    methods = subclass.own_methods(base, nnx.Module)
    methods.pop("set_view", None)
    members = {name: subclass.routed(method, run) for name, method in methods.items()}
    return subclass.subclass(base, policy, members, _wrapped_type, pytree=base._pytree__is_pytree)


def call_with_state(
    policy: Policy, function: Callable[..., Any], args: Any, kwargs: Any, warned: set[Untouched]
) -> Any:
    """Runs `function` on copies of the NNX objects among its arguments, then applies what it changed.

    The first argument holds the weights. Only changes are written back, so a model that changes
    nothing may be closed over by a jitted function, as the plain one may.
    """
    leaves, structure = jax.tree.flatten((args, kwargs), is_leaf=_is_node)
    nodes = [leaf for leaf in leaves if _is_node(leaf)]
    originals = _members(nodes)
    weights = _weights(args[0])

    def pure(*values: Any) -> tuple[Any, Any]:
        # Not `nnx.clone`, which fails on an `nnx.List` under `nnx.capture`.
        copies = nnx.unflatten(*nnx.flatten(nodes, graph=True), copy_variables=True)
        members = _members(copies)
        twins = {id(original): member for original, member in zip(originals, members, strict=True)}
        for member in members:
            if isinstance(member, nnx.Variable):
                # A value may be a dict that is filled in place, as by `sow`.
                member.set_raw_value(jax.tree.map(lambda x: x, member.get_raw_value()))
        for (variable, _), value in zip(weights, values, strict=True):
            twins[id(variable)].set_raw_value(value)
        before = list(map(_fingerprints, members))

        remaining = iter(copies)
        new_args, new_kwargs = jax.tree.unflatten(structure, [next(remaining) if _is_node(x) else x for x in leaves])
        output = function(*new_args, **new_kwargs)
        changes = [list(_changes(member, old)) for member, old in zip(members, before, strict=True)]
        numbers = {id(member): _Member(number) for number, member in enumerate(members)}
        return jax.tree.map(lambda x: numbers.get(id(x), x), (output, changes), is_leaf=lambda x: id(x) in numbers)

    values = [variable.get_raw_value() for variable, _ in weights]
    results = call(policy, pure, values, [names for _, names in weights], warned)
    output, changes = jax.tree.map(lambda x: originals[x.number] if isinstance(x, _Member) else x, results)
    for original, changed in zip(originals, changes, strict=True):
        for key, *new in changed:
            if not new:
                delattr(original, key)
            elif isinstance(original, nnx.Param):
                original.set_raw_value(_trees.cast_like(new[0], original.get_raw_value()))
            elif isinstance(original, nnx.Variable):
                original.set_raw_value(new[0])
            else:
                setattr(original, key, new[0])
    return output


class _Member:
    """Stands in a result for one of the objects that went in."""

    def __init__(self, number: int) -> None:
        self.number = number


def _fingerprints(node: Any) -> dict[Any, tuple[Any, ...]]:
    """For each entry, a value to compare by equality, then objects to compare by identity."""
    if isinstance(node, nnx.Variable):
        leaves, structure = jax.tree.flatten(node.get_raw_value())
        return {"value": (structure, *leaves)}
    return {key: (None, value) for key, value in _contents(node).items()}


def _changes(node: Any, before: dict[Any, tuple[Any, ...]]) -> Iterator[tuple[Any, ...]]:
    """`(key, value)` for what was set, and `(key,)` for what was deleted."""
    after = _fingerprints(node)
    for key, value in _contents(node).items():
        old, new = before.get(key), after[key]
        if old is None or old[0] != new[0] or any(map(operator.is_not, old[1:], new[1:])):
            yield key, value
    yield from ((key,) for key in before if key not in after)


def _is_node(x: Any) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _members(nodes: list[Any]) -> list[Any]:
    return [node for _, node in nnx.iter_graph(nodes, graph=True) if _is_node(node)]


def _contents(node: Any) -> dict[str, Any]:
    if isinstance(node, nnx.Variable):
        return {"value": node.get_raw_value()}
    return {key: value for key, value in vars(node).items() if not str(key).startswith("_pytree__")}


def _weights(root: Any) -> list[tuple[nnx.Variable, list[str]]]:
    """Each floating-point parameter once, with all the paths that lead to it."""
    found: dict[int, tuple[nnx.Variable, list[str]]] = {}
    for path, variable in _walk(root, (), ()):
        if isinstance(variable, nnx.Param) and _trees.is_float(variable.get_raw_value()):
            found.setdefault(id(variable), (variable, []))[1].append("/".join(map(str, path)))
    return list(found.values())


def _walk(node: Any, path: tuple[Any, ...], ancestors: tuple[int, ...]) -> Iterator[tuple[Any, nnx.Variable]]:
    """Unlike NNX's own iterators, this visits a shared node under each of its names."""
    if isinstance(node, nnx.Variable):
        yield path, node
    elif id(node) not in ancestors:
        children: Any = ()
        if isinstance(node, nnx.Pytree):
            children = _contents(node).items()
        elif isinstance(node, Mapping):
            children = node.items()
        elif isinstance(node, list | tuple):
            children = enumerate(node)
        for key, child in children:
            yield from _walk(child, (*path, key), (*ancestors, id(node)))
