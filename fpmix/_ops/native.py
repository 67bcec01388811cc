"""Decides whether a JAX call goes native, and reaches the library through XLA's FFI."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from fpmix_kernels import backend, library


def choose(requested: str | None) -> backend.Choice:
    """The back end for the function being traced, whose devices are not yet known."""
    mesh = jax.sharding.get_abstract_mesh()
    per_device = jax.device_count() == 1 if mesh.empty else mesh.are_all_axes_manual or mesh.size == 1
    gathers = None if per_device else "outside shard_map, a native call would gather sharded arrays"
    return backend.choose(requested, jax.default_backend(), drawback=gathers)


def call(name: str, results: Any, **options: Any) -> Callable[..., Any]:
    """The handler `fpmix_xla_<name>` as a function that returns arrays like `results`."""
    handler = jax.ffi.ffi_call(_registered(name), results, vmap_method="sequential", **options)

    def typed(*arrays: Any, **attributes: Any) -> Any:
        # JAX would take the results to be the same on every device.
        axes = frozenset().union(*map(varying_axes, arrays))
        return jax.tree.map(lambda x: _varying(x, axes), handler(*varying_alike(*arrays), **attributes))

    return typed


@functools.cache
def _registered(name: str) -> str:
    handler = getattr(library.load(), f"fpmix_xla_{name}")
    jax.ffi.register_ffi_target(f"fpmix_{name}", jax.ffi.pycapsule(handler), platform="cpu")
    return f"fpmix_{name}"


def varying_axes(x: Any) -> frozenset[Any]:
    """The `shard_map` axes along which `x` differs from device to device."""
    return jax.typeof(x).manual_axis_type.varying


def varying_alike(*arrays: Any) -> list[Any]:
    """The arrays, each typed as varying along every `shard_map` axis that any of them varies along."""
    axes = frozenset().union(*map(varying_axes, arrays))
    return [_varying(x, axes) for x in arrays]


def _varying(x: Any, axes: frozenset[Any]) -> Any:
    more = axes - varying_axes(x)
    return jax.lax.pcast(x, tuple(more), to="varying") if more else x
