"""Reaches the native library through XLA's FFI."""

import ctypes
from collections.abc import Callable
from typing import Any

import jax

from fpmix._trees import PyTree
from fpmix_kernels.backends.native import library

_targets: dict[tuple[str, str, ctypes.CDLL], str] = {}


def call(
    platform: str, name: str, results: PyTree, *, workspace: int = 0, aliases: dict[int, int] | None = None
) -> Callable[..., Any]:
    """The handler `fpmix_xla_<name>` as a function that returns arrays like `results`.

    `aliases` maps arguments to the results that take over their buffers.
    """
    leaves, structure = jax.tree.flatten(results)
    handler = jax.ffi.ffi_call(
        _registered(name, platform, library.load(platform)),
        [jax.ShapeDtypeStruct((workspace,), "uint8"), *leaves],
        vmap_method="sequential",
        input_output_aliases={argument: 1 + result for argument, result in (aliases or {}).items()},
    )
    return lambda *arrays, **attributes: jax.tree.unflatten(structure, handler(*arrays, **attributes)[1:])


def _registered(name: str, platform: str, kernels: ctypes.CDLL) -> str:
    if (name, platform, kernels) not in _targets:
        # One name for each library that a platform is given.
        earlier = sum(known[:2] == (name, platform) for known in _targets)
        target = f"fpmix_{name}_{earlier}" if earlier else f"fpmix_{name}"
        handler = jax.ffi.pycapsule(getattr(kernels, f"fpmix_xla_{name}"))
        jax.ffi.register_ffi_target(target, handler, platform="CUDA" if platform == "cuda" else platform)
        _targets[name, platform, kernels] = target
    return _targets[name, platform, kernels]
