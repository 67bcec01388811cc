"""Small helpers for pytrees."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax


def find(tree: Any, kind: Any) -> list[Any]:
    """The outermost nodes of `tree` that are instances of `kind`."""
    return [x for x in jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, kind)) if isinstance(x, kind)]


def replace(tree: Any, kind: type, node: Any) -> Any:
    """`tree` with `node` in place of each instance of `kind`."""
    return jax.tree.map(lambda x: node if isinstance(x, kind) else x, tree, is_leaf=lambda x: isinstance(x, kind))


def cast_like(new: Any, old: Any) -> Any:
    """`new` in the dtypes of `old`, so that a step's results can be its next arguments."""

    def cast(x: Any, like: Any) -> Any:
        dtype = jax.typeof(like).dtype
        return x if jax.typeof(x).dtype == dtype else jax.numpy.asarray(x).astype(dtype)

    return jax.tree.map(cast, new, old)


def is_float(x: Any) -> bool:
    return hasattr(x, "dtype") and jax.numpy.issubdtype(x.dtype, jax.numpy.floating)


def is_inexact(x: Any) -> bool:
    return jax.numpy.issubdtype(jax.typeof(x).dtype, jax.numpy.inexact)


def is_on_host(x: Any) -> bool:
    return jax.typeof(x).memory_space == jax.memory.Space.Host


def starts_with_variables(inputs: Sequence[Any]) -> bool:
    """Whether a linen module's inputs are those of `apply`, and not just of `__call__`."""
    return bool(inputs) and isinstance(inputs[0], Mapping) and "params" in inputs[0]


def has_nnx_nodes(tree: Any) -> bool:
    """Whether `tree` holds NNX objects. It cannot if NNX, which is slow to import, is not loaded."""
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and bool(find(tree, nnx.Pytree))


def of_arrays(function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Callable[..., Any], list[Any]]:
    """The call as a function of its arrays alone, and those arrays."""
    leaves, structure = jax.tree.flatten((args, kwargs))

    def flat(*arrays: Any) -> Any:
        given = iter(arrays)
        args, kwargs = jax.tree.unflatten(structure, [next(given) if hasattr(x, "shape") else x for x in leaves])
        return function(*args, **kwargs)

    return flat, [x for x in leaves if hasattr(x, "shape")]
