"""Decides whether a JAX call goes native, and reaches the library through XLA's FFI."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from fpmix_kernels import backend, library, selftest
from fpmix_kernels.backend import Work


def platform() -> str:
    """That of the function being traced, whose devices are not yet known."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    name = jax.default_backend() if device is None else getattr(device, "platform", device)
    return _gpu_maker() if name == "gpu" else name


@functools.cache
def _gpu_maker() -> str:
    return "cuda" if "cuda" in jax.devices("gpu")[0].client.platform_version.lower() else "rocm"


def choose(
    requested: str | None,
    work: Work = Work(),  # noqa: B008
    obstacle: str | None = None,
    per_shard: bool = False,
) -> backend.Choice:
    """`per_shard` says that the caller would partition a native call."""
    mesh = jax.sharding.get_abstract_mesh()
    per_device = jax.device_count() == 1 if mesh.empty else mesh.are_all_axes_manual or mesh.size == 1
    gathers = None if per_device or per_shard else "outside shard_map, a native call would gather sharded arrays"
    return backend.choose(requested, platform(), work, obstacle=obstacle, drawback=gathers, trial=_trial)


def _trial(name: str, work: Work) -> backend.Obstacle | None:
    from fpmix._ops.probe import probe

    devices = jax.local_devices(backend=platform())
    found = (selftest.trial(device, functools.partial(probe, device), name, work) for device in devices)
    return next(filter(None, found), None)


def call(name: str, results: Any, *, workspace: int = 0, aliases: dict[int, int] | None = None) -> Callable[..., Any]:
    """The handler `fpmix_xla_<name>` as a function that returns arrays like `results`.

    `aliases` maps arguments to the results that take over their buffers.
    """
    leaves, structure = jax.tree.flatten(results)
    handler = jax.ffi.ffi_call(
        _registered(name, library.load(platform()), platform()),
        [jax.ShapeDtypeStruct((workspace,), "uint8"), *leaves],
        vmap_method="sequential",
        input_output_aliases={argument: 1 + result for argument, result in (aliases or {}).items()},
    )

    def typed(*arrays: Any, **attributes: Any) -> Any:
        # JAX would take the results to be the same on every device.
        axes = frozenset().union(*map(varying_axes, arrays))
        _, *made = handler(*varying_alike(*arrays), **attributes)
        return jax.tree.unflatten(structure, [_varying(x, axes) for x in made])

    return typed


_targets: dict[tuple[str, Any], str] = {}


def _registered(name: str, kernels: Any, platform: str) -> str:
    if (name, kernels) not in _targets:
        # One name for each library that a platform is given.
        earlier = sum(known == name for known, _ in _targets)
        target = f"fpmix_{name}_{earlier}" if earlier else f"fpmix_{name}"
        _register(target, jax.ffi.pycapsule(getattr(kernels, f"fpmix_xla_{name}")), platform)
        # Arrays that were put on the CPU beside a GPU still find a kernel.
        if platform == "cuda":
            _register(target, jax.ffi.pycapsule(getattr(library.host(), f"fpmix_xla_{name}")), "cpu")
        _targets[name, kernels] = target
    return _targets[name, kernels]


def _register(target: str, handler: Any, platform: str) -> None:
    jax.ffi.register_ffi_target(target, handler, platform="CUDA" if platform == "cuda" else platform)


def pallas_interpreter() -> Any:
    """What a Pallas call takes as `interpret=`. The quick interpreter cannot type its values inside `shard_map`."""
    from jax.experimental.pallas import tpu

    return platform() == "cpu" and (tpu.InterpretParams() if jax.sharding.get_abstract_mesh().manual_axes else True)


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
