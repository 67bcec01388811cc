"""What a module holds but has no public way to show."""

from collections.abc import Collection

from torch import nn


def forward_pre_hooks(module: nn.Module) -> Collection[object]:
    """A copy of a module takes its hooks along, so only the module knows which it has."""
    return module._forward_pre_hooks.values()


def uncompiled(module: nn.Module) -> nn.Module:
    """What `torch.compile` was given, if this is its wrapper, whose name would show in each key of a `state_dict`."""
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner


def copy_layer_versions(source: object, target: object) -> None:
    """From one of a module's state dicts to another. Without them, a layer such as BatchNorm migrates its state."""
    vars(target)["_metadata"] = getattr(source, "_metadata", None)
