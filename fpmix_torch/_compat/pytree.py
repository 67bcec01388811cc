"""torch's pytrees.

They have no public module. Users and libraries register their containers here, and `torch.compile` and `torch.func`
read this registry, so a walk of our own would miss what they see.
"""

from torch.utils._pytree import (
    keystr,
    register_pytree_node,
    tree_flatten,
    tree_leaves,
    tree_leaves_with_path,
    tree_map,
    tree_map_only,
    tree_map_with_path,
    tree_unflatten,
)

__all__ = [
    "keystr",
    "register_pytree_node",
    "tree_flatten",
    "tree_leaves",
    "tree_leaves_with_path",
    "tree_map",
    "tree_map_only",
    "tree_map_with_path",
    "tree_unflatten",
]
