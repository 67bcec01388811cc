"""Lets `pickle` and `torch.load` read files that name the paths of commit 8d42a6d."""

import torch

from fpmix_core import old_names
from fpmix_core.policy.policy import Policy
from fpmix_core.policy.recipe import Recipe
from fpmix_kernels.formats import QTensor
from fpmix_kernels.scale_rule import ScalerState, ScaleRule
from fpmix_torch._layers import Linear

# These hold only data.
_SAFE = (Policy, Recipe, ScaleRule, ScalerState, QTensor, Linear)


def restore() -> None:
    old_names.restore("fpmix_torch")
    # With `weights_only=True`, a class that the user allows is allowed only under the path that it has today.
    old_paths = {new: old for old, new in old_names.OLD_NAMES.items()}
    torch.serialization.add_safe_globals([(cls, old_paths[f"{cls.__module__}.{cls.__qualname__}"]) for cls in _SAFE])
