"""Decides whether a torch call goes native, and holds what every native call needs."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from fpmix_kernels import abi, selftest
from fpmix_kernels.backends import selection
from fpmix_kernels.backends.native import library
from fpmix_kernels.backends.selection import Work

TYPES = {torch.float32: abi.F32, torch.float16: abi.F16, torch.bfloat16: abi.BF16, torch.float64: abi.F64}

_operators = torch.library.Library("fpmix", "DEF")


def choose(requested: str | None, device: torch.device, work: Work, obstacle: str | None = None) -> selection.Choice:
    platform = "rocm" if device.type == "cuda" and torch.version.hip else device.type
    return selection.choose(requested, platform, work, obstacle=obstacle, trial=functools.partial(_trial, device))


def chosen(requested: str | None, device: torch.device, work: Work, obstacle: str | None = None) -> str:
    """The back end's name. Under torch.compile it is chosen once, while tracing."""
    return _chosen(
        requested, device, obstacle, work.operation, work.blocks, work.formats, work.dtype, work.fast_accumulation
    )


@torch.compiler.assume_constant_result
def _chosen(requested: str | None, device: torch.device, obstacle: str | None, *work: Any) -> str:
    return choose(requested, device, Work(*work), obstacle).name


@torch.compiler.assume_constant_result
def uses_blas(device: torch.device) -> bool:
    return library.uses_blas(device.type)


@torch.compiler.assume_constant_result
def multiplies_bf16(device: torch.device) -> bool:
    """Whether torch can sum a product of bfloat16 matrices in float32 there. GPUs before the A100 cannot."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def _trial(device: torch.device, name: str, work: Work) -> selection.Obstacle | None:
    from fpmix_torch._ops.probe import probe

    if selftest.is_due(device, name, work) and torch.cuda.is_available() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "fpmix tests each kernel at its first use, which a CUDA graph cannot capture. Run a step first."
        )
    return selftest.trial(device, functools.partial(probe, device), name, work)


def may_require_grad(x: torch.Tensor) -> bool:
    """Under `vmap`, a tensor hides whether it does."""
    if x.requires_grad or torch.compiler.is_compiling():
        return x.requires_grad or torch._C._are_functorch_transforms_active()
    return torch._C._functorch.is_functorch_wrapped_tensor(x) and may_require_grad(torch._C._functorch.get_unwrapped(x))


def define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Registers an operator. Unless it works in place, `vmap` runs it once per batch element."""
    name = _operators.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    for key in ("CPU", "CUDA"):
        _operators.impl(name, kernel, key)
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


def run(kernel: str, device: torch.device, *arguments: Any, workspace: int = 0) -> None:
    """Calls `fpmix_<kernel>` on torch's intra-op threads, or on the device's current stream."""
    kernels = library.load(device.type)
    context = abi.Context(count=torch.get_num_threads(), openmp=_openmp())
    if device.type == "cuda":
        context.stream, context.device = torch.cuda.current_stream(device).cuda_stream, device.index
    if workspace:
        # torch hands a freed block only to later work on the same stream, so it may go when this returns.
        scratch = torch.empty(workspace, dtype=torch.uint8, device=device)
        context.workspace, context.workspace_bytes = scratch.data_ptr(), workspace
    getattr(kernels, f"fpmix_{kernel}")(*arguments, ctypes.byref(context))


@functools.cache
def _openmp() -> int | None:
    """The entry point of the OpenMP runtime that torch is linked to, if there is one."""
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return entry and ctypes.cast(entry, ctypes.c_void_p).value
