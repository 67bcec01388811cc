"""Which of a model's weights a level stores in 16 bits. `initialize` and `shard` must agree on it."""

from torch import nn

from fpmix_kernels import moments
from fpmix_torch._policy.wrap import foreign_parameters


def narrowable(model: nn.Module) -> set[str]:
    """The names of the weights that a level above O0 keeps in 16 bits."""
    foreign = foreign_parameters(model)
    names = set()
    for name, weight in model.named_parameters():
        if weight in foreign or _is_parametrised(name):
            continue
        if weight.is_floating_point() and moments.is_large(weight.shape):
            names.add(name)
    return names


def _is_parametrised(name: str) -> bool:
    """What a parametrisation computes from its original was not written for 16 bits."""
    return "parametrizations" in name.split(".") or name.endswith(("weight_v", "weight_orig"))
