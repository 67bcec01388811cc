"""`wrap` for NNX modules."""

import dataclasses
import functools
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import jax
from flax import nnx

from fpmix import _trees
from fpmix._compat.classes import change_class
from fpmix._compat.nnx import attributes
from fpmix._policy import subclass
from fpmix._policy.call import call
from fpmix._policy.subclass import Method
from fpmix._trees import PyTree
from fpmix_core.policy.explanation import Untouched
from fpmix_core.policy.policy import Policy
from fpmix_core.policy.rules import check_rules
from fpmix_kernels.pickling import pickled_as

# An object of NNX's graph, which a call may change.
Node: TypeAlias = nnx.Pytree | nnx.Variable


def wrap(module: nnx.Module, policy: Policy) -> nnx.Module:
    """A new module that shares `module`'s variables, and so its ties to other modules."""
    weights = _weights(module)
    check_rules(policy.rules, [name for _, names in weights for name in names])
    wrapped = nnx.clone(module, variables=False, graph=True)
    change_class(wrapped, _wrapped_type(subclass.unwrapped_type(module), policy))
    if policy.param:
        for variable, _ in weights:
            variable.set_raw_value(policy.cast_to_param(variable.get_raw_value()))
    return wrapped


@pickled_as("fpmix._wrapped_nnx_type")
@functools.cache
def _wrapped_type(base: type, policy: Policy) -> type:
    warned: set[Untouched] = set()

    def run(module: nnx.Module, method: Method, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        def as_written(copy: nnx.Module, /, *args: object, **kwargs: object) -> object:
            # The copy's methods call each other as written, inside this one trace.
            change_class(copy, base)
            return method(copy, *args, **kwargs)

        return call_with_state(policy, as_written, (module, *args), kwargs, warned)

    methods = subclass.own_methods(base, nnx.Module)
    methods.pop("set_view", None)
    members = {name: subclass.routed(method, run) for name, method in methods.items()}
    return subclass.subclass(base, policy, members, _wrapped_type, pytree=jax.tree_util.is_tree_node(base))


class _Changes(NamedTuple):
    """What a call did to one node. A variable has one attribute, "value"."""

    assigned: list[tuple[str, object]]
    deleted: list[str]


@dataclasses.dataclass
class _NodeNumber:
    """Stands in a result for one of the nodes that went in."""

    number: int


def call_with_state(
    policy: Policy, function: Method, args: tuple[object, ...], kwargs: dict[str, object], warned: set[Untouched]
) -> object:
    """Runs `function` on copies of the NNX objects among its arguments, then applies what it changed.

    The first argument holds the weights. Only changes are written back, so a model that changes
    nothing may be closed over by a jitted function, as the plain one may.
    """
    leaves, structure = jax.tree.flatten((args, kwargs), is_leaf=_is_node)
    roots = [leaf for leaf in leaves if _is_node(leaf)]
    originals = _nodes_under(roots)
    weights = _weights(args[0])

    def pure(*values: jax.Array) -> tuple[object, list[_Changes]]:
        # Not `nnx.clone`, which fails on an `nnx.List` under `nnx.capture`.
        copied_roots = nnx.unflatten(*nnx.flatten(roots, graph=True), copy_variables=True)
        copies = _nodes_under(copied_roots)
        traced = {id(variable): value for (variable, _), value in zip(weights, values, strict=True)}
        for original, copy in zip(originals, copies, strict=True):
            if isinstance(copy, nnx.Variable):
                # A value may be a dict that is filled in place, as by `sow`, so each container is made anew.
                copy.set_raw_value(jax.tree.map(lambda x: x, traced.get(id(original), copy.get_raw_value())))
        before = [_fingerprints(copy) for copy in copies]

        remaining = iter(copied_roots)
        new_args, new_kwargs = jax.tree.unflatten(structure, [next(remaining) if _is_node(x) else x for x in leaves])
        output = function(*new_args, **new_kwargs)
        changes = [_changes(copy, old) for copy, old in zip(copies, before, strict=True)]
        numbers = {id(copy): _NodeNumber(number) for number, copy in enumerate(copies)}
        return jax.tree.map(lambda x: numbers.get(id(x), x), (output, changes), is_leaf=lambda x: id(x) in numbers)

    values = [variable.get_raw_value() for variable, _ in weights]
    results = call(policy, pure, values, [names for _, names in weights], warned)
    output, changes = jax.tree.map(lambda x: originals[x.number] if isinstance(x, _NodeNumber) else x, results)
    for original, changed in zip(originals, changes, strict=True):
        _apply(changed, original)
    return output


def _apply(changes: _Changes, node: Node) -> None:
    for name, value in changes.assigned:
        if isinstance(node, nnx.Param):
            node.set_raw_value(_trees.cast_like(value, node.get_raw_value()))
        elif isinstance(node, nnx.Variable):
            node.set_raw_value(value)
        else:
            setattr(node, name, value)
    for name in changes.deleted:
        delattr(node, name)


class _Fingerprint(NamedTuple):
    """Of an attribute. It is unchanged if the structure is equal and the leaves are the same objects."""

    structure: object
    leaves: list[object]

    def matches(self, other: "_Fingerprint") -> bool:
        return self.structure == other.structure and all(map(operator.is_, self.leaves, other.leaves))


def _fingerprints(node: Node) -> dict[str, _Fingerprint]:
    if isinstance(node, nnx.Variable):
        leaves, structure = jax.tree.flatten(node.get_raw_value())
        return {"value": _Fingerprint(structure, leaves)}
    return {name: _Fingerprint(None, [value]) for name, value in attributes(node).items()}


def _changes(node: Node, before: dict[str, _Fingerprint]) -> _Changes:
    after = _fingerprints(node)
    values = {"value": node.get_raw_value()} if isinstance(node, nnx.Variable) else attributes(node)
    assigned = [name for name in after if name not in before or not before[name].matches(after[name])]
    return _Changes([(name, values[name]) for name in assigned], [name for name in before if name not in after])


def _is_node(x: object) -> bool:
    return isinstance(x, nnx.Pytree | nnx.Variable)


def _nodes_under(roots: list[Node]) -> list[Node]:
    return [node for _, node in nnx.iter_graph(roots, graph=True) if _is_node(node)]


def _weights(root: PyTree) -> list[tuple[nnx.Variable, list[str]]]:
    """Each floating-point parameter once, with all the paths that lead to it."""
    found: dict[int, tuple[nnx.Variable, list[str]]] = {}
    for path, variable in _walk(root, (), ()):
        if isinstance(variable, nnx.Param) and _trees.is_float(variable.get_raw_value()):
            _, paths = found.setdefault(id(variable), (variable, []))
            paths.append("/".join(path))
    return list(found.values())


def _walk(
    node: object, path: tuple[str, ...], ancestors: tuple[int, ...]
) -> Iterator[tuple[tuple[str, ...], nnx.Variable]]:
    """Unlike NNX's own iterators, this visits a shared node under each of its names."""
    if isinstance(node, nnx.Variable):
        yield path, node
    elif id(node) not in ancestors:
        children: Iterable[tuple[object, object]] = ()
        if isinstance(node, nnx.Pytree):
            children = attributes(node).items()
        elif isinstance(node, Mapping):
            children = node.items()
        elif isinstance(node, list | tuple):
            children = enumerate(node)
        for key, child in children:
            yield from _walk(child, (*path, str(key)), (*ancestors, id(node)))
