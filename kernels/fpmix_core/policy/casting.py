"""Casts trees of either framework, without loading one that is not in use."""

import copy
import dataclasses
import sys
from typing import Any

import numpy as np

from fpmix_core.policy.precision import DTYPE_NAMES


def cast_tree(tree: Any, precision: str) -> Any:
    """`tree` with its floating-point arrays in `precision`, and all else as it was."""
    if torch := sys.modules.get("torch"):
        leaves = torch.utils._pytree.tree_leaves(tree)
        in_jax = "jax" in sys.modules or any(isinstance(x, np.ndarray | np.generic) for x in leaves)
        if not in_jax or any(isinstance(x, torch.Tensor) for x in leaves):
            return cast_tensors(torch, tree, precision)
    return cast_arrays(tree, precision)


def cast_tensors(torch: Any, tree: Any, precision: str) -> Any:
    def cast(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return x.to(getattr(torch, DTYPE_NAMES[precision])) if x.is_floating_point() else x
        if dataclasses.is_dataclass(x) and not isinstance(x, type):
            x = copy.copy(x)
            for field in dataclasses.fields(x):
                object.__setattr__(x, field.name, cast_tensors(torch, getattr(x, field.name), precision))
        return x

    return cast(tree) if isinstance(tree, torch.Tensor) else torch.utils._pytree.tree_map(cast, tree)


def cast_arrays(tree: Any, precision: str) -> Any:
    import jax
    import jax.numpy as jnp

    def cast(x: Any) -> Any:
        is_float = isinstance(x, jax.Array | np.ndarray | np.generic) and jnp.issubdtype(x.dtype, jnp.floating)
        return x.astype(getattr(jnp, DTYPE_NAMES[precision])) if is_float else x

    return jax.tree.map(cast, tree)
