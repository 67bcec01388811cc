"""Builds the C++ targets of tests/CMakeLists.txt."""

import fcntl
import platform
import shutil
import sys

import pytest

from support import ROOT, run

needs_the_shim = pytest.mark.skipif(platform.machine() != "x86_64", reason="the SIMT shim runs on x86-64 alone")


def build(name, *targets, flags="-O1", **options):
    """Returns the folder that holds the targets. Each `name` has its own, which later runs reuse."""
    if not shutil.which("cmake"):
        pytest.skip("needs CMake")
    folder = ROOT / "build" / f"tests-{sys.implementation.cache_tag}-{name}"
    folder.mkdir(parents=True, exist_ok=True)
    options = {"FPMIX_XLA": "OFF", "FPMIX_CUDA": "OFF", "FPMIX_TESTS": "ON", "CMAKE_CXX_FLAGS": flags} | options
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        run("cmake", "-S", ROOT / "kernels", "-B", folder, *(f"-D{key}={value}" for key, value in options.items()))
        run("cmake", "--build", folder, "--parallel", 2, "--target", *targets)
    return folder / "tests"
