"""Chooses the back end of a torch call."""

import functools
import os
from collections.abc import Hashable
from typing import Any

import torch

from fpmix_kernels import selftest
from fpmix_kernels.backends import selection
from fpmix_kernels.backends.entry import Backend, Obstacle, Work
from fpmix_kernels.backends.native import library
from fpmix_kernels.backends.selection import Choice
from fpmix_kernels.known_answers.case import Harness
from fpmix_torch._backends.bindings import BINDINGS
from fpmix_torch._backends.bindings.base import Binding
from fpmix_torch._backends.harness import harness, refuse_capture


def choose(requested: str | None, device: torch.device, work: Work, obstacle: str | None = None) -> Choice:
    platform = "rocm" if device.type == "cuda" and torch.version.hip else device.type
    self_test = functools.partial(_self_test, device)
    return selection.choose(requested, platform, work, obstacle=obstacle, self_test=self_test)


def binding(requested: str | None, device: torch.device, work: Work, obstacle: str | None = None) -> Binding:
    """The kernels of the back end that `choose` gives. Under torch.compile it is chosen once, while tracing."""
    fields = work.operation, work.blocks, work.formats, work.dtype, work.fast_accumulation
    return BINDINGS[_chosen(requested, device, obstacle, *fields)]


@torch.compiler.assume_constant_result
def _chosen(requested: str | None, device: torch.device, obstacle: str | None, *work: Any) -> str:
    return choose(requested, device, Work(*work), obstacle).name


def circumstances() -> Hashable:
    """What a remembered choice depends on besides its arguments: the variable, and the native kernels' source."""
    return os.environ.get("FPMIX_BACKEND"), library.load


def harness_for(backend: str, device: torch.device) -> Harness[torch.Tensor]:
    """What the self-test needs to run that back end there."""
    return harness(BINDINGS[backend], device)


def _self_test(device: torch.device, backend: Backend, work: Work) -> Obstacle | None:
    if selftest.is_due(device, backend, work):
        refuse_capture()
    return selftest.run_once(device, functools.partial(harness_for, backend.name, device), backend, work)
