"""Chooses the back end for a call."""

import functools
import os
import warnings
from typing import NamedTuple

from fpmix_kernels import library

BACKENDS = ("native", "portable")


class Choice(NamedTuple):
    name: str
    reason: str


def check_name(name: str | None, source: str = "backend") -> None:
    if name is not None and name not in BACKENDS:
        raise ValueError(f"{source}={name!r} is not a back end. Choose from: {', '.join(BACKENDS)}.")


def choose(requested: str | None, device: str, *, obstacle: str | None = None, drawback: str | None = None) -> Choice:
    """The back end for arrays on `device`, a platform name such as "cpu".

    The front end may know an `obstacle` that rules the native back end out, or a `drawback` that
    leaves it to those who ask for it.
    """
    source = "backend"
    if requested is None:
        source, requested = "FPMIX_BACKEND", os.environ.get("FPMIX_BACKEND") or None
    check_name(requested, source)
    if requested == "portable":
        return Choice("portable", f"{source} names it")

    if device != "cpu":
        obstacle = f"there are no native kernels for {device} devices"
    if obstacle is None:
        try:
            library.load()
        except library.LibraryUnavailable as error:
            obstacle = str(error)
            if requested is None:
                _warn_once(obstacle)
    if requested == "native":
        if obstacle:
            raise RuntimeError(f"{source}='native' cannot serve: {obstacle}. Or use 'portable'.")
        return Choice("native", f"{source} names it")
    if reason := obstacle or drawback:
        return Choice("portable", reason)
    return Choice("native", "the default on a CPU")


@functools.cache
def _warn_once(obstacle: str) -> None:
    warnings.warn(
        f"fpmix is using its slower portable back end: {obstacle}. "
        "Set FPMIX_BACKEND=portable to accept that and silence this warning.",
        stacklevel=2,
    )
