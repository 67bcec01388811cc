"""Casts trees of either framework, using only a framework that is already loaded."""

import sys
from typing import Any

import numpy as np

from fpmix.config.precision import DTYPE_NAMES


def cast_tree(tree: Any, precision: str) -> Any:
    """`tree` with its floating-point arrays in `precision`, and all else as it was."""
    name = DTYPE_NAMES[precision]
    if torch := sys.modules.get("torch"):
        pytree = torch.utils._pytree

        def is_float_tensor(x: Any) -> bool:
            return isinstance(x, torch.Tensor) and x.is_floating_point()

        leaves = pytree.tree_leaves(tree)
        if any(map(is_float_tensor, leaves)):
            return pytree.tree_map(lambda x: x.to(getattr(torch, name)) if is_float_tensor(x) else x, tree)
        if "jax" not in sys.modules and not any(isinstance(x, np.ndarray | np.generic) for x in leaves):
            return tree

    import jax

    def is_float_array(x: Any) -> bool:
        return isinstance(x, jax.Array | np.ndarray | np.generic) and jax.dtypes.issubdtype(x.dtype, np.floating)

    return jax.tree.map(lambda x: x.astype(getattr(jax.numpy, name)) if is_float_array(x) else x, tree)
