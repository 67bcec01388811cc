"""The package's build backend: scikit-build-core, with a CUDA compiler chosen for it.

docs/install.md gives the rules. Run as a script, it prints what a build without isolation needs installed first.
"""

import ctypes
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403 (the hooks that need no compiler stay as they are)

Settings = dict[str, Any]

# One release's parts, since nvcc's own wheel does not pin the others. Every driver of CUDA 13 runs 13.0's code.
COMPILER = [
    "nvidia-cuda-nvcc==13.0.88",
    "nvidia-nvvm==13.0.88",
    "nvidia-cuda-crt==13.0.88",
    "nvidia-cuda-cccl==13.0.85",
    "nvidia-cuda-runtime==13.0.96",
]
COMPILER_MAJOR = 13
OLDEST_MAJOR = 12
CMAKE_SWITCH = "cmake.define.FPMIX_CUDA"
CMAKE_COMPILER = "cmake.define.CMAKE_CUDA_COMPILER"


class NoCompiler(Exception):
    """There is no nvcc that would serve; the message says why."""


def request(settings: Settings) -> str:
    """FPMIX_CUDA's value: "0", "1", "pypi", or "" to go by the machine."""
    value = os.environ.get("FPMIX_CUDA", "")
    if value not in ("", "0", "1", "pypi"):
        sys.exit(f"FPMIX_CUDA={value!r} is not a choice. Choose from: 1 (require the CUDA kernels), 0, pypi.")
    if str(settings.get(CMAKE_SWITCH)).upper() in ("OFF", "0", "FALSE", "NO", "N"):
        if value in ("1", "pypi"):
            sys.exit(f"FPMIX_CUDA={value} asks for what {CMAKE_SWITCH} turns off. Leave out one of the two.")
        return "0"
    return value


def driver_major() -> int | None:
    """The newest major version of CUDA that this machine's driver runs, if it has one."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    # The toolkit's stub of this library returns an error.
    return None if driver.cuDriverGetVersion(ctypes.byref(version)) else version.value // 1000


def check(nvcc: str, driver: int | None) -> None:
    """Raises unless this nvcc compiles a kernel here, for a driver of that major version."""
    if not shutil.which(nvcc):
        raise NoCompiler(f"{nvcc} is not a program")
    release = re.search(r"release (\d+)", subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout)
    if not release or int(release[1]) < OLDEST_MAJOR:
        raise NoCompiler(f"{nvcc} is not nvcc {OLDEST_MAJOR} or later")
    if driver is not None and driver < int(release[1]):
        raise NoCompiler(f"{nvcc} is for CUDA {release[1]}, and the driver for CUDA {driver}")
    host = ["-ccbin", name] if (name := os.environ.get("CUDAHOSTCXX")) else []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "trial.cu").write_text("__global__ void trial() {}\n")
        command = [nvcc, *host, *os.environ.get("CUDAFLAGS", "").split(), "-c", "trial.cu"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise NoCompiler(f"{nvcc} does not work here:\n{done.stderr.strip()}\nCUDAHOSTCXX can name another g++ for it")


def choose(settings: Settings) -> str | None:
    """The path of the machine's own nvcc, or `None` for PyPI's."""
    asked, driver = request(settings), driver_major()
    if asked == "pypi":
        return None
    # A compiler that is named may be meant for another machine's driver, and is never replaced.
    if named := settings.get(CMAKE_COMPILER) or os.environ.get("CUDACXX"):
        check(named, None)
        return str(shutil.which(named))

    reason = "no nvcc is on PATH"
    toolkit = os.environ.get("CUDA_PATH")
    if own := shutil.which("nvcc") or (toolkit and shutil.which(Path(toolkit, "bin", "nvcc"))):
        try:
            check(str(own), driver)
            return str(own)
        except NoCompiler as error:
            reason = str(error)
    if driver is None and not asked:
        raise NoCompiler(f"{reason}, and there is no NVIDIA driver. Set FPMIX_CUDA=1 to build them all the same")
    if driver is not None and driver < COMPILER_MAJOR:
        raise NoCompiler(
            f"{reason}, and the driver, for CUDA {driver}, is too old for PyPI's nvcc {COMPILER_MAJOR}. Update it to "
            "580 or later, or put nvcc 12 on PATH. To build for another machine, set FPMIX_CUDA=pypi"
        )
    return None


def compiler_from_pypi() -> str:
    """Its path. It also tells the linker where that compiler's runtime is."""
    fix = f"Build with isolation, which is pip's default, or first run: pip install {' '.join(COMPILER)}"
    try:
        files = importlib.metadata.files("nvidia-cuda-nvcc") or []
    except importlib.metadata.PackageNotFoundError:
        files = []
    nvcc = next((Path(file.locate()) for file in files if file.name == "nvcc"), None)
    if nvcc is None:
        raise NoCompiler(f"PyPI's nvcc is not installed. {fix}")
    try:
        check(str(nvcc), None)
    except NoCompiler as error:
        raise NoCompiler(f"{error}. If its parts are of different releases: {fix}") from None
    # nvcc looks in lib64, and the wheels have lib.
    folders = [str(nvcc.parent.parent / "lib"), os.environ.get("LIBRARY_PATH")]
    os.environ["LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
    return str(nvcc)


def requirements(settings: Settings | None) -> list[str]:
    settings = settings or {}
    try:
        return COMPILER if request(settings) != "0" and choose(settings) is None else []
    except NoCompiler:
        # The build itself reports it.
        return []


def with_compiler(settings: Settings | None) -> Settings:
    """The settings, with CMake told which compiler to use, or to use none."""
    settings = settings or {}
    asked = request(settings)
    settings = settings | {"cmake.define.FPMIX_CUDA_REQUIRED": "ON" if asked in ("1", "pypi") else "OFF"}
    if asked == "0":
        return settings | {CMAKE_SWITCH: "OFF"}
    try:
        nvcc = choose(settings) or compiler_from_pypi()
    except NoCompiler as error:
        if asked:
            sys.exit(f"FPMIX_CUDA={asked} asks for the CUDA kernels, but {error}.")
        print(f"fpmix is built without its CUDA kernels: {error}.", file=sys.stderr)
        return settings | {CMAKE_SWITCH: "OFF"}
    print(f"fpmix's CUDA kernels are built with {nvcc}.", file=sys.stderr)
    return settings | {CMAKE_SWITCH: "ON", CMAKE_COMPILER: nvcc}


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + requirements(config_settings)


def get_requires_for_build_editable(config_settings: Settings | None = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + requirements(config_settings)


def build_wheel(
    wheel_directory: str, config_settings: Settings | None = None, metadata_directory: str | None = None
) -> str:
    return build.build_wheel(wheel_directory, with_compiler(config_settings), metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: Settings | None = None, metadata_directory: str | None = None
) -> str:
    return build.build_editable(wheel_directory, with_compiler(config_settings), metadata_directory)


if __name__ == "__main__":
    print("\n".join(requirements(None)))
