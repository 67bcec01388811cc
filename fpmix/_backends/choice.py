"""Chooses the back end of a JAX call, for the devices that its program is compiled for."""

import dataclasses
import functools

import jax

from fpmix._backends.bindings import BINDINGS
from fpmix._backends.bindings.base import Binding
from fpmix._backends.harness import harness
from fpmix_kernels import selftest
from fpmix_kernels.backends import selection
from fpmix_kernels.backends.entry import Backend, Capability, Obstacle, Work
from fpmix_kernels.backends.selection import Choice, Request
from fpmix_kernels.known_answers.case import Harness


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
    has_symbolic_shapes: bool = False

    @property
    def follows_rules(self) -> bool:
        return self.is_partitioned and self.no_rules_because is None

    def choose(self, request: Request | str | None, work: Work, *, has_rule: bool = False) -> Choice:
        """`has_rule` says that the caller knows how to run an opaque kernel on each shard."""
        drawback = obstacle = None
        if self.is_partitioned:
            drawback = self.no_rules_because if has_rule else "a native call would gather sharded arrays"
        if self.is_exported:
            drawback = "the program is being exported, and jax.export saves no kernels but JAX's own"
        if self.has_symbolic_shapes:
            obstacle = "its kernels take no symbolic shapes. Export with fixed ones"
        return selection.choose(
            request, self.platform, work, obstacle=obstacle, drawback=drawback, self_test=self._self_test
        )

    def binding(self, request: Request, work: Work, *, has_rule: bool = False) -> Binding:
        """The kernels of the back end that `choose` gives."""
        return BINDINGS[self.choose(request, work, has_rule=has_rule).name](self.platform)

    def _self_test(self, backend: Backend, work: Work) -> Obstacle | None:
        try:
            devices = jax.local_devices(backend=self.platform)
        except RuntimeError:  # The program is being compiled for another machine.
            return selection.documented_obstacle(backend, work, self.capability)
        for device in devices:
            make_harness = functools.partial(harness_for, backend.name, device)
            if obstacle := selftest.run_once(device, make_harness, backend, work):
                return obstacle
        return None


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


def harness_for(backend: str, device: jax.Device) -> Harness[jax.Array]:
    """What the self-test needs to run that back end there."""
    return harness(BINDINGS[backend](_gpu_maker() if device.platform == "gpu" else device.platform), device)
