"""Registers kernels as torch operators, and calls the native library."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

import torch

from fpmix_kernels import abi
from fpmix_kernels.backends.native import library
from fpmix_torch._compat import eager, extension, pytree

TYPES = {torch.float32: abi.F32, torch.float16: abi.F16, torch.bfloat16: abi.BF16, torch.float64: abi.F64}

_CPU = torch.device("cpu")
_operators = torch.library.Library("fpmix", "DEF")

_Result = TypeVar("_Result")


class _VmapInfo(Protocol):
    batch_size: int


def define(schema: str, kernel: Callable[..., _Result], fake: Callable[..., _Result]) -> Callable[..., _Result]:
    """Registers an operator. Unless it works in place, `vmap` runs it once per batch element."""
    name = _operators.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    for key in ("CPU", "CUDA"):
        _operators.impl(name, kernel, key)
    torch.library.register_fake(f"fpmix::{name}", fake, lib=_operators)
    operator = getattr(torch.ops.fpmix, name).default
    if not name.endswith("_"):
        torch.library.register_vmap(operator, functools.partial(_one_by_one, operator), lib=_operators)
    return operator


def _one_by_one(
    operator: Callable[..., object], info: _VmapInfo, in_dims: Sequence[object], *args: object
) -> tuple[object, object]:
    leaves, structure = pytree.tree_flatten(args)
    dims: list[object] = []
    for arg, given in zip(args, in_dims, strict=True):
        # A list of tensors has a list of axes. One axis, or `None`, serves all of any other argument.
        dims += given if isinstance(given, list | tuple) else [given] * len(pytree.tree_leaves(arg))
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


def run(kernel: str, device: torch.device, *arguments: object, workspace: int = 0) -> None:
    """Calls `fpmix_<kernel>` on torch's intra-op threads, or on the device's current stream."""
    kind = "cpu" if device == _CPU else device.type
    function = getattr(library.load(kind), f"fpmix_{kernel}")
    if kind == "cpu" and not workspace:
        function(*arguments, _on_threads(torch.get_num_threads()))
        return
    context = abi.Context(count=torch.get_num_threads(), openmp=_openmp())
    if kind == "cuda":
        context.stream, context.device = eager.current_stream(device), device.index
    if workspace:
        # torch hands a freed block only to later work on the same stream, so it may go when this returns.
        scratch = torch.empty(workspace, dtype=torch.uint8, device=device)
        context.workspace, context.workspace_bytes = scratch.data_ptr(), workspace
    function(*arguments, ctypes.byref(context))


@functools.cache
def _on_threads(count: int) -> bytes:
    """An `fpmix_context`."""
    return bytes(abi.Context(count=count, openmp=_openmp()))


@functools.cache
def _openmp() -> int | None:
    """The entry point of the OpenMP runtime that torch is linked to, if there is one."""
    entry = getattr(ctypes.CDLL(extension.path()), "GOMP_parallel", None)
    return entry and ctypes.cast(entry, ctypes.c_void_p).value
