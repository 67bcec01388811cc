"""What fpmix borrows of torch's pytrees and dispatch modes. A failure here means that torch has changed them."""

import dataclasses

import torch

from fpmix_torch._compat import pytree
from fpmix_torch._compat.dispatch import TorchDispatchMode

TREE = {"a": [1, (2.0, None)], "b": 3}


def test_a_tree_is_taken_apart_and_rebuilt():
    leaves, structure = pytree.tree_flatten(TREE)
    assert leaves == pytree.tree_leaves(TREE) == [1, 2.0, None, 3]
    assert pytree.tree_unflatten(leaves, structure) == TREE
    assert pytree.tree_map(str, TREE) == {"a": ["1", ("2.0", "None")], "b": "3"}
    assert pytree.tree_map_only(int, str, TREE) == {"a": ["1", (2.0, None)], "b": "3"}


def test_each_leaf_has_a_path():
    paths = [pytree.keystr(keys) for keys, _ in pytree.tree_leaves_with_path(TREE)]
    assert paths == ["['a'][0]", "['a'][1][0]", "['a'][1][1]", "['b']"]
    assert pytree.tree_leaves(pytree.tree_map_with_path(lambda keys, _: pytree.keystr(keys), TREE)) == paths


def test_torchs_own_transforms_see_a_registered_class():
    @dataclasses.dataclass
    class Box:
        content: torch.Tensor

    pytree.register_pytree_node(Box, lambda box: ([box.content], None), lambda contents, _: Box(*contents))
    assert torch.vmap(lambda box: box.content.sum())(Box(torch.ones(2, 3))).tolist() == [3, 3]


def test_a_dispatch_mode_sees_forward_and_backward():
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func.overloadpacket.__name__)
            return func(*args, **(kwargs or {}))

    x = torch.ones((), requires_grad=True)
    with Recorder():
        x.sin().backward()
    assert seen[0] == "sin" and "cos" in seen
