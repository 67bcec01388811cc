"""Chooses the back end for a call."""

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from fpmix_kernels.backends.native import library
from fpmix_kernels.formats import Block, dtype_name, format_of

BACKENDS = ("native", "portable", "pallas")

# An NVIDIA GPU's compute capability.
Capability = tuple[int, int]
FIRST_WITH_FP8 = (8, 9)


class Request(NamedTuple):
    """The back end that a call names, if any, and the argument or variable that names it."""

    name: str | None
    source: str


class Choice(NamedTuple):
    name: str
    reason: str
    failed_trial: bool = False
    """Whether a faster back end was passed over for failing its self-test."""


class Work(NamedTuple):
    """What a call asks for. The rest is for `matmul_nt`: its operands' tiles and formats, and how it is to sum."""

    operation: str = "unscale"
    blocks: tuple[Block, ...] = ()
    formats: tuple[str, ...] = ()
    dtype: str = "float32"
    fast_accumulation: bool = False


def product_of(a: Any, b: Any, dtype: Any, fast_accumulation: bool = False) -> Work:
    """The work of multiplying two `QTensor`s."""
    blocks = tuple([None if q.block is None else tuple(q.block) for q in (a, b)])
    return Work("matmul_nt", blocks, (format_of(a.data), format_of(b.data)), dtype_name(dtype), fast_accumulation)


class Obstacle(NamedTuple):
    reason: str
    is_fault: bool = False
    """Whether something is wrong, and not just unsupported. Falling back then warns."""


def check_name(name: str | None, source: str = "backend") -> None:
    if name is not None and name not in BACKENDS:
        raise ValueError(f"{source}={name!r} is not a back end. Choose from: {', '.join(BACKENDS)}.")


def request_for(backend: Request | str | None) -> Request:
    """What the argument `backend=` asks for, or else the environment."""
    if isinstance(backend, Request):
        return backend
    request = Request(backend, "backend")
    if backend is None:
        request = Request(os.environ.get("FPMIX_BACKEND") or None, "FPMIX_BACKEND")
    check_name(*request)
    return request


def choose(
    request: Request | str | None,
    device: str,
    work: Work = Work(),  # noqa: B008 (it is immutable)
    *,
    obstacle: str | None = None,
    drawback: str | None = None,
    trial: Callable[[str, Work], Obstacle | None] | None = None,
) -> Choice:
    """The back end for arrays on `device`, a platform name such as "cpu" or "cuda".

    The front end may know an `obstacle` that leaves only the portable back end, or a `drawback` that
    leaves the native one to those who ask for it. `trial` runs a back end's self-test on an accelerator.
    """
    requested, source = request_for(request)
    if requested == "pallas" and source != "backend" and work.operation not in ("unscale", "matmul_nt"):
        requested = None
    if requested == "portable":
        return Choice("portable", f"{source} names it")
    if requested is None and drawback:
        return _fall_back(device, work, Obstacle(drawback))

    name = requested or "native"
    found = (
        Obstacle(obstacle)
        if obstacle
        else _native_obstacle(device)
        if name == "native"
        else _pallas_obstacle(device, work)
    )
    tried = found is None and device != "cpu"
    if tried and trial is not None:
        found = trial(name, work)
    if found is None:
        return Choice(name, f"{source} names it" if requested else f"the default on {device}")
    if requested:
        raise RuntimeError(f"{source}={name!r} cannot serve: {found.reason}. Or use 'portable'.")
    return _fall_back(device, work, found)._replace(failed_trial=tried and found.is_fault)


def _fall_back(device: str, work: Work, obstacle: Obstacle) -> Choice:
    if device in ("cuda", "rocm") and work.operation == "matmul_nt":
        _warn_once(f"{obstacle.reason}. It multiplies FP8 operands in bf16, and is no faster than bf16")
    elif obstacle.is_fault:
        _warn_once(obstacle.reason)
    return Choice("portable", obstacle.reason)


def documented_obstacle(name: str, work: Work, capability: Capability | None) -> Obstacle | None:
    """In place of the self-test, for a GPU that is compiled for but absent: what its maker says that it lacks."""
    if work.operation != "matmul_nt" or capability is None:
        return None
    if name == "pallas":
        return None if capability[0] == 9 else Obstacle("its product needs a Hopper GPU")
    if (1, 32) in work.blocks:
        is_supported = capability >= (10, 0)
    else:
        is_supported = capability[0] == 9 if any(work.blocks) else capability >= FIRST_WITH_FP8
    return None if is_supported else Obstacle("cuBLASLt has no FP8 product for these scales on this device")


def _native_obstacle(device: str) -> Obstacle | None:
    if device not in ("cpu", "cuda"):
        return Obstacle(f"there are no native kernels for {device} devices")
    try:
        library.load(device)
    except library.LibraryUnavailable as error:
        return Obstacle(str(error), is_fault=True)
    return None


def _pallas_obstacle(device: str, work: Work) -> Obstacle | None:
    served = {"cpu": ("unscale", "matmul_nt"), "tpu": ("unscale", "matmul_nt"), "cuda": ("matmul_nt",)}.get(device, ())
    if work.operation not in served:
        return Obstacle(f"on {device} devices it has {' and '.join(served) or 'no kernels'}, not {work.operation}")
    if (1, 32) in work.blocks:
        return Obstacle("its product takes no tiles of (1, 32), which mxfp8 uses")
    return None


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"fpmix is using its slower portable back end: {reason}. "
        "Set FPMIX_BACKEND=portable to accept that and silence this warning.",
        stacklevel=2,
    )
