"""Which part of backward is running."""

import torch


def running_node_name() -> str | None:
    """Such as "SqrtBackward0"; `None` in forward. The public way needs a hook on every node of the graph."""
    node = torch._C._current_autograd_node()
    return None if node is None else node.name()
