"""Types and small helpers for pytrees."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeGuard, TypeVar

import jax
from jax.typing import ArrayLike

# Any class can be registered as a pytree, so no narrower type is true. Unlike `Any`, this one lets mypy refuse code
# that indexes a tree or reads its attributes: it must go through `jax.tree`, or check the type first.
PyTree: TypeAlias = object

# A pytree that comes back with the structure it went in with: `def unscale(grads: TreeT) -> TreeT`.
TreeT = TypeVar("TreeT")

# A leaf that is an array, or stands for one under `jax.eval_shape`.
Shaped: TypeAlias = jax.Array | jax.ShapeDtypeStruct

KeyPath: TypeAlias = tuple[object, ...]  # as `jax.tree.flatten_with_path` gives it

_Node = TypeVar("_Node")
_Result = TypeVar("_Result")


def find(tree: PyTree, kind: type[_Node] | tuple[type[_Node], ...]) -> list[_Node]:
    """The outermost nodes of `tree` that are instances of `kind`."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def replace(tree: TreeT, kind: type, replacement: PyTree) -> TreeT:
    """`tree` with `replacement` in place of each instance of `kind`."""

    def matches(node: object) -> bool:
        return isinstance(node, kind)

    return jax.tree.map(lambda node: replacement if matches(node) else node, tree, is_leaf=matches)


def cast_like(new: TreeT, old: PyTree) -> TreeT:
    """`new` in the dtypes of `old`, so that a step's results can be its next arguments."""

    def cast(x: ArrayLike, like: ArrayLike) -> ArrayLike:
        dtype = jax.typeof(like).dtype
        return x if jax.typeof(x).dtype == dtype else jax.numpy.asarray(x).astype(dtype)

    return jax.tree.map(cast, new, old)


def is_float(x: object) -> TypeGuard[jax.Array]:
    """Whether `x` is an array of floats, or stands for one. A Python float is not."""
    return hasattr(x, "dtype") and jax.numpy.issubdtype(x.dtype, jax.numpy.floating)


def is_inexact(x: ArrayLike | Shaped) -> bool:
    return jax.numpy.issubdtype(jax.typeof(x).dtype, jax.numpy.inexact)


def is_on_host(x: ArrayLike | Shaped) -> bool:
    return jax.typeof(x).memory_space == jax.memory.Space.Host


def starts_with_variables(inputs: Sequence[PyTree]) -> bool:
    """Whether a linen module's inputs are those of `apply`, and not just of `__call__`."""
    return bool(inputs) and isinstance(inputs[0], Mapping) and "params" in inputs[0]


def has_nnx_nodes(tree: PyTree) -> bool:
    """Whether `tree` holds NNX objects. It cannot if NNX, which is slow to import, is not loaded."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and bool(find(tree, nnx.Pytree))


def of_arrays(
    function: Callable[..., _Result], args: Sequence[PyTree], kwargs: Mapping[str, PyTree]
) -> tuple[Callable[..., _Result], list[Any]]:
    """The call as a function of its arrays alone, and those arrays."""
    leaves, structure = jax.tree.flatten((args, kwargs))

    def flat(*arrays: Shaped) -> _Result:
        given = iter(arrays)
        args, kwargs = jax.tree.unflatten(structure, [next(given) if hasattr(x, "shape") else x for x in leaves])
        return function(*args, **kwargs)

    return flat, [x for x in leaves if hasattr(x, "shape")]
