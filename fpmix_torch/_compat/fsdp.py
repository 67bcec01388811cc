"""What FSDP2 has done to a module.

The public test, `isinstance(module, FSDPModule)`, would import all of FSDP2 for models that never use it. Nothing
public says whether a module has run.
"""

from torch import nn


def is_sharded(module: nn.Module | type[nn.Module]) -> bool:
    """Whether `fully_shard` was called on this very module, or made this class."""
    return hasattr(module, "_get_fsdp_state")


def has_run(module: nn.Module) -> bool:
    """Whether the module is sharded and has had its first forward, which fixes its parameters' types."""
    get_state = getattr(module, "_get_fsdp_state", None)
    return get_state is not None and get_state()._is_root is not None
