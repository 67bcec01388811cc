"""Finds and loads the native library."""

import ctypes
import functools
import itertools
import os
from pathlib import Path
from typing import Any

import fpmix_kernels
from fpmix_kernels import abi

_FILE = "libfpmix.so"


class LibraryUnavailable(RuntimeError):
    """The native library is missing or cannot be loaded; the message says why."""


def load() -> ctypes.CDLL:
    """The native library. Its kernels raise `RuntimeError` when they refuse a call."""
    library = _open()
    if isinstance(library, str):
        raise LibraryUnavailable(library)
    return library


def isa() -> str:
    """The instruction set that the CPU kernels use."""
    return load().fpmix_isa().decode()


def supported_isas() -> list[str]:
    """The instruction sets that this processor can run, worst first."""
    return _supported_isas(load())


def _supported_isas(library: ctypes.CDLL) -> list[str]:
    names = map(library.fpmix_supported_isa, itertools.count())
    return [name.decode() for name in itertools.takewhile(bool, names)]


def _raise_on_error(message: Any, *_: object) -> Any:
    if message is not None:
        raise RuntimeError(f"fpmix's native kernel refused the call: {message.decode()}")


@functools.cache
def _open() -> ctypes.CDLL | str:
    """The library, or the reason why there is none."""
    # An editable install spreads the package over two folders.
    paths = [path for folder in fpmix_kernels.__path__ if (path := Path(folder, _FILE)).exists()]
    if not paths:
        return "fpmix was installed without a C++ compiler; install g++ or clang++, then reinstall fpmix"
    try:
        library = ctypes.CDLL(str(paths[0]))
    except OSError as error:
        return f"the native library does not load ({error}); reinstall fpmix on this machine"
    if library.fpmix_abi_version() != abi.VERSION:
        return f"{paths[0]} was built from another version of fpmix; reinstall fpmix"

    library.fpmix_isa.restype = library.fpmix_supported_isa.restype = ctypes.c_char_p
    library.fpmix_supported_isa.argtypes = [ctypes.c_int64]
    library.fpmix_unscale_overlaps.argtypes = [ctypes.c_void_p, ctypes.c_int64]
    for name, arguments in abi.CHECKED.items():
        function = getattr(library, name)
        function.argtypes, function.restype, function.errcheck = arguments, ctypes.c_char_p, _raise_on_error

    if wanted := os.environ.get("FPMIX_ISA"):
        if wanted not in (choices := _supported_isas(library)):
            raise ValueError(f"FPMIX_ISA={wanted!r} is not available. This processor has: {', '.join(choices)}.")
        library.fpmix_select_isa(wanted.encode())
    return library
