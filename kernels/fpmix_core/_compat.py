"""The one private name of torch that shared code borrows: its pytrees, which have no public module.

`Policy.cast_to_compute` and its like take trees of tensors, even in a process that never imports `fpmix_torch`. So they
cannot use that package's `_compat`, and are handed the `torch` that is loaded.
"""

from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

Tree = TypeVar("Tree")


def torch_tree_leaves(torch: ModuleType, tree: object) -> list[object]:
    return torch.utils._pytree.tree_leaves(tree)


def torch_tree_map(torch: ModuleType, function: Callable[..., object], tree: Tree) -> Tree:
    return torch.utils._pytree.tree_map(function, tree)
