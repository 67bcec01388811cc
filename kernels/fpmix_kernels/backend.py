"""Chooses the back end for a call."""

import functools
import os
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from fpmix_kernels import library
from fpmix_kernels.formats import Block, dtype_name, format_of

BACKENDS = ("native", "portable", "pallas")


class Choice(NamedTuple):
    name: str
    reason: str
    failed_trial: bool = False
    """Whether a faster back end was passed over for failing its self-test."""


class Work(NamedTuple):
    """What a call asks for. The rest is for `matmul_nt`: its operands' tiles and formats, and its result's type."""

    operation: str = "unscale"
    blocks: tuple[Block, ...] = ()
    formats: tuple[str, ...] = ()
    dtype: str = "float32"
    fast_accumulation: bool = False


def product_of(a: Any, b: Any, dtype: Any) -> Work:
    """The work of multiplying two `QTensor`s."""
    blocks = tuple([None if q.block is None else tuple(q.block) for q in (a, b)])
    return Work("matmul_nt", blocks, (format_of(a.data), format_of(b.data)), dtype_name(dtype))


class Obstacle(NamedTuple):
    reason: str
    is_fault: bool = False
    """Whether something is wrong, and not just unsupported. Falling back then warns."""


def check_name(name: str | None, source: str = "backend") -> None:
    if name is not None and name not in BACKENDS:
        raise ValueError(f"{source}={name!r} is not a back end. Choose from: {', '.join(BACKENDS)}.")


def choose(
    requested: str | None,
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
    source = "backend"
    if requested is None:
        source, requested = "FPMIX_BACKEND", os.environ.get("FPMIX_BACKEND") or None
    check_name(requested, source)
    if requested == "pallas" and source != "backend" and work.operation not in ("unscale", "matmul_nt"):
        requested = None
    if requested == "portable":
        return Choice("portable", f"{source} names it")
    if requested is None and drawback:
        return Choice("portable", drawback)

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
    if found.is_fault:
        _warn_once(found.reason)
    return Choice("portable", found.reason, tried and found.is_fault)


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
def _warn_once(obstacle: str) -> None:
    warnings.warn(
        f"fpmix is using its slower portable back end: {obstacle}. "
        "Set FPMIX_BACKEND=portable to accept that and silence this warning.",
        stacklevel=2,
    )
