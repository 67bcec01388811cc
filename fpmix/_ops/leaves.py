"""Takes the gradients out of a tree as real arrays, and puts results back."""

from collections.abc import Sequence
from typing import Any, Generic

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fpmix._trees import PyTree, TreeT

_SUPPORTED = ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")


class Leaves(Generic[TreeT]):
    """`arrays` holds a tree's floating-point leaves, a complex one as its two parts stacked."""

    def __init__(self, tree: TreeT, argument: str = "grads") -> None:
        self._structure: Any
        keyed, self._structure = jax.tree.flatten_with_path(tree)
        self._leaves = [leaf for _, leaf in keyed]
        self._paths = [path for path, _ in keyed]
        self._positions: list[int] = []
        self.arrays: list[jax.Array] = []
        for position, (path, leaf) in enumerate(keyed):
            if not (hasattr(leaf, "dtype") or isinstance(leaf, int | float | complex)):
                raise TypeError(f"{argument}{jax.tree_util.keystr(path)} is {leaf!r}, not an array.")
            dtype = leaf.dtype if hasattr(leaf, "dtype") else type(leaf)
            if not jnp.issubdtype(dtype, jnp.inexact):
                continue
            array = jnp.asarray(leaf)
            if array.dtype.name not in _SUPPORTED:
                raise TypeError(
                    f"{argument}{jax.tree_util.keystr(path)} has dtype {array.dtype}. "
                    f"Cast it to one of: {', '.join(_SUPPORTED)}."
                )
            self._positions.append(position)
            self.arrays.append(jnp.stack([array.real, array.imag]) if jnp.iscomplexobj(array) else array)

    def rebuild(self, arrays: Sequence[jax.Array]) -> TreeT:
        """The tree, with `arrays` in place of its own."""
        leaves = list(self._leaves)
        for position, array in zip(self._positions, arrays, strict=True):
            leaves[position] = jax.lax.complex(*array) if jnp.iscomplexobj(leaves[position]) else array
        return jax.tree.unflatten(self._structure, leaves)

    def addends(self, tree: PyTree) -> list[jax.Array]:
        """The arrays of `add_to`, once it is known to match this tree."""
        other = Leaves(tree, "add_to")
        if other._structure != self._structure or other._positions != self._positions:
            raise ValueError(
                "add_to must have the structure of grads, with floating-point leaves in the same places.\n"
                f"grads: {self._structure}\nadd_to: {other._structure}"
            )
        for position, mine, theirs in zip(self._positions, self.arrays, other.arrays, strict=True):
            pair = jnp.asarray(self._leaves[position]), jnp.asarray(other._leaves[position])
            if (
                pair[0].shape != pair[1].shape
                or mine.shape != theirs.shape
                or result_dtype(mine) != result_dtype(theirs)
            ):
                raise ValueError(
                    f"add_to{jax.tree_util.keystr(self._paths[position])} is {jax.typeof(pair[1])}, but its "
                    f"gradient is {jax.typeof(pair[0])}. Give it the gradient's shape and unscaled dtype."
                )
        return other.arrays


def result_dtype(grad: jax.Array) -> DTypeLike:
    return jnp.float64 if grad.dtype == jnp.float64 else jnp.float32
