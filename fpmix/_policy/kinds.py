"""Tells the kinds of model apart, without importing a library just to ask: whoever has its module has imported it."""

import sys
from typing import TYPE_CHECKING, TypeGuard

if TYPE_CHECKING:
    from flax import linen, nnx


def is_linen(model: object) -> TypeGuard["linen.Module"]:
    return _is_module_of("flax.linen", model)


def is_nnx(model: object) -> TypeGuard["nnx.Module"]:
    return _is_module_of("flax.nnx", model)


def is_torch(model: object) -> bool:
    return _is_module_of("torch.nn", model)


def _is_module_of(package: str, model: object) -> bool:
    return package in sys.modules and isinstance(model, sys.modules[package].Module)
