"""Decides whether a JAX call goes native, for the devices that its program is compiled for."""

import dataclasses
import functools

import jax

from fpmix_kernels import selftest
from fpmix_kernels.backends import selection
from fpmix_kernels.backends.selection import Capability, Choice, Obstacle, Request, Work


@dataclasses.dataclass(frozen=True)
class Target:
    """Where one operation will run."""

    platform: str
    capability: Capability | None = None
    """An NVIDIA GPU's, if it is known."""
    is_partitioned: bool = False
    """Whether XLA is still to split the operation among several devices."""
    no_rules_because: str | None = None
    """Why XLA cannot then follow a partitioning rule of ours, if it cannot."""
    is_exported: bool = False
    """Whether `jax.export` will save the program, which may then hold only what JAX promises to keep."""

    @property
    def follows_rules(self) -> bool:
        return self.is_partitioned and self.no_rules_because is None

    def choose(self, request: Request | str | None, work: Work, *, has_rule: bool = False) -> Choice:
        """`has_rule` says that the caller knows how to run a native call on each shard."""
        drawback = None
        if self.is_partitioned:
            drawback = self.no_rules_because if has_rule else "a native call would gather sharded arrays"
        return selection.choose(request, self.platform, work, drawback=drawback, trial=functools.partial(_trial, self))


def platform() -> str:
    """That of the default device."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    name = jax.default_backend() if device is None else getattr(device, "platform", device)
    return _gpu_maker() if name == "gpu" else name


@functools.cache
def _gpu_maker() -> str:
    return "cuda" if "cuda" in jax.devices("gpu")[0].client.platform_version.lower() else "rocm"


def choose(requested: str | None, work: Work) -> Choice:
    """The back end on the default device alone."""
    return Target(platform()).choose(requested, work)


def _trial(target: Target, name: str, work: Work) -> Obstacle | None:
    from fpmix._ops.probe import probe

    try:
        devices = jax.local_devices(backend=target.platform)
    except RuntimeError:  # The program is being compiled for another machine.
        return selection.documented_obstacle(name, work, target.capability)
    found = (selftest.trial(device, functools.partial(probe, device), name, work) for device in devices)
    return next(filter(None, found), None)
