"""The private parts of `nn.Module` that a policy uses."""

from collections.abc import Iterable

from torch import nn

# The method that `nn.DataParallel` calls to copy a module. Nothing public tells a module that it is being replicated.
REPLICATE = "_replicate_for_data_parallel"


def own_parameters(module: nn.Module) -> Iterable[nn.Parameter | None]:
    """`module.parameters(recurse=False)` is ten times slower, and this runs at each call of each submodule."""
    return module._parameters.values()
