"""Decides whether a torch call goes native, and holds what every native call needs."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from fpmix_kernels import abi, backend

TYPES = {torch.float32: abi.F32, torch.float16: abi.F16, torch.bfloat16: abi.BF16, torch.float64: abi.F64}

_operators = torch.library.Library("fpmix", "DEF")


@torch.compiler.assume_constant_result
def is_chosen(requested: str | None, device: str, obstacle: str | None = None) -> bool:
    return backend.choose(requested, device, obstacle=obstacle).name == "native"


def may_require_grad(x: torch.Tensor) -> bool:
    """Under `vmap`, a tensor hides whether it does."""
    if x.requires_grad or torch.compiler.is_compiling():
        return x.requires_grad or torch._C._are_functorch_transforms_active()
    return torch._C._functorch.is_functorch_wrapped_tensor(x) and may_require_grad(torch._C._functorch.get_unwrapped(x))


def define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Registers a CPU operator. Unless it works in place, `vmap` runs it once per batch element."""
    name = _operators.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    _operators.impl(name, kernel, "CPU")
    torch.library.register_fake(f"fpmix::{name}", fake, lib=_operators)
    operator = getattr(torch.ops.fpmix, name).default
    if not name.endswith("_"):
        torch.library.register_vmap(operator, functools.partial(_one_by_one, operator), lib=_operators)
    return operator


def _one_by_one(operator: Any, info: Any, in_dims: Any, *args: Any) -> tuple[Any, Any]:
    leaves, structure = pytree.tree_flatten(args)
    dims = [
        dim
        for arg, dims in zip(args, in_dims, strict=True)
        for dim in (dims if isinstance(dims, list | tuple) else [dims] * len(pytree.tree_leaves(arg)))
    ]
    results = []
    for i in range(info.batch_size):
        element = [x if dim is None else x.select(dim, i) for x, dim in zip(leaves, dims, strict=True)]
        results.append(operator(*pytree.tree_unflatten(element, structure)))
    stacked = pytree.tree_map(_stacked, *results)
    return stacked, pytree.tree_map(lambda _: 0, stacked)


def _stacked(*parts: torch.Tensor) -> torch.Tensor:
    if parts[0].is_floating_point() and parts[0].itemsize == 1:  # Autocast refuses to stack FP8.
        return torch.stack([x.view(torch.uint8) for x in parts]).view(parts[0].dtype)
    return torch.stack(parts)


def threads() -> Any:
    """torch's intra-op threads, as the C ABI takes them."""
    return ctypes.byref(abi.Threads(count=torch.get_num_threads(), openmp=_openmp()))


@functools.cache
def _openmp() -> int | None:
    """The entry point of the OpenMP runtime that torch is linked to, if there is one."""
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return entry and ctypes.cast(entry, ctypes.c_void_p).value
