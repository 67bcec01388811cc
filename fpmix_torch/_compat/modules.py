"""The private parts of `nn.Module` that a policy uses."""

from collections.abc import Mapping

from torch import nn

# The method that `nn.DataParallel` calls to copy a module. Nothing public tells a module that it is being replicated.
REPLICATE = "_replicate_for_data_parallel"


def own_parameters(module: nn.Module) -> Mapping[str, nn.Parameter | None]:
    """`parameters(recurse=False)` and `module.weight` are ten times slower, and each call of a module asks."""
    return module._parameters


def own_modules(module: nn.Module) -> Mapping[str, nn.Module | None]:
    return module._modules
