"""Which CUDA compiler a build takes, on machines made of stand-in compilers and drivers."""

import ast
import os
import shutil
import subprocess
import sys

import pytest

from support import ROOT, run

BACKEND = ROOT / "kernels" / "building"
# The hooks run as pip would call them, over a stand-in for scikit-build-core that returns what it is given.
HOOKS = """
import sys, types
engine = types.ModuleType("scikit_build_core.build")
engine.get_requires_for_build_wheel = engine.get_requires_for_build_editable = lambda settings: []
engine.build_wheel = engine.build_editable = lambda folder, settings, metadata: settings
sys.modules[engine.__name__], sys.modules["scikit_build_core"] = engine, types.SimpleNamespace(build=engine)
import fpmix_build as backend
settings = {settings!r}
wheel = backend.get_requires_for_build_wheel(settings), backend.build_wheel("", settings)
assert wheel == (backend.get_requires_for_build_editable(settings), backend.build_editable("", settings))
print(wheel)
"""


def write_nvcc(path, release):
    """A release that ends in "!" refuses to compile."""
    path.parent.mkdir(parents=True)
    compiles = "echo unsupported GNU version >&2; exit 1" if release.endswith("!") else "exit 0"
    path.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo "release {release}" && exit\n{compiles}\n')
    path.chmod(0o755)


@pytest.fixture
def build_on(tmp_path):
    """Returns a function that gives the compiler taken ("own", "pypi", "none" or "error"), and the output."""

    def build(nvcc=None, driver=None, asked="", pypi="13.0", settings=None, **environment):
        if nvcc:
            write_nvcc(tmp_path / "own" / "nvcc", nvcc)
        if pypi:
            write_nvcc(tmp_path / "pypi" / "bin" / "nvcc", pypi)
            (record := tmp_path / "nvidia_cuda_nvcc-13.0.88.dist-info").mkdir()
            (record / "METADATA").write_text("Name: nvidia-cuda-nvcc\n")
            (record / "RECORD").write_text("pypi/bin/nvcc,,\n")
        # With no driver, it answers as the toolkit's stub does. That also hides a real one.
        source = f"int cuDriverGetVersion(int* version) {{ *version = {driver or 0}; return {0 if driver else 34}; }}"
        compiler = [shutil.which("cc"), "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
        subprocess.run(compiler, input=source, text=True, check=True)
        machine = {
            "PATH": str(tmp_path / "own"),
            "LD_LIBRARY_PATH": f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}",
            "PYTHONPATH": f"{BACKEND}:{tmp_path}",
            "FPMIX_CUDA": asked,
            "CUDACXX": "",
            "CUDA_PATH": "",
        }
        command = sys.executable, "-S", "-c", HOOKS.format(settings=settings)
        done = run(*command, check=False, **machine | environment)
        assert "Traceback" not in done.stdout, done.stdout
        if done.returncode:
            return "error", done.stdout
        required, defines = ast.literal_eval(done.stdout.splitlines()[-1])
        assert (defines["cmake.define.FPMIX_CUDA_REQUIRED"] == "ON") == (asked in ("1", "pypi"))
        if defines["cmake.define.FPMIX_CUDA"] == "OFF":
            assert not required or pypi != "13.0"
            return "none", done.stdout
        taken = defines["cmake.define.CMAKE_CUDA_COMPILER"].removeprefix(f"{tmp_path}/").partition("/")[0]
        assert any(name.startswith("nvidia-cuda-nvcc==") for name in required) == (taken == "pypi")
        return taken, done.stdout

    return build


@pytest.mark.parametrize(
    ("machine", "taken", "message"),
    [
        ({}, "none", "no NVIDIA driver"),
        ({"nvcc": "12.4"}, "own", ""),
        ({"nvcc": "12.4", "driver": 13000}, "own", ""),
        ({"nvcc": "12.9", "driver": 12020}, "own", ""),
        ({"driver": 13000}, "pypi", ""),
        ({"asked": "1"}, "pypi", ""),
        ({"nvcc": "11.8", "driver": 13010}, "pypi", ""),
        ({"nvcc": "12.0!", "driver": 13000}, "pypi", ""),
        ({"nvcc": "13.0", "driver": 12080, "asked": "pypi"}, "pypi", ""),
        ({"driver": 12080}, "none", "too old"),
        ({"driver": 12080, "asked": "1"}, "error", "Update it to 580"),
        ({"nvcc": "13.0", "driver": 12080}, "none", "is for CUDA 13, and the driver for CUDA 12"),
        ({"driver": 13000, "pypi": None}, "none", "pip install nvidia-cuda-nvcc=="),
        ({"asked": "1", "pypi": None}, "error", "pip install nvidia-cuda-nvcc=="),
        ({"driver": 13000, "pypi": "13.0!"}, "none", "unsupported GNU version"),
        ({"asked": "1", "pypi": "13.0!"}, "error", "unsupported GNU version"),
        ({"nvcc": "13.0", "driver": 12080, "CUDACXX": "nvcc"}, "own", ""),
        ({"asked": "1", "CUDACXX": "no-such-nvcc"}, "error", "no-such-nvcc is not a program"),
        ({"nvcc": "13.0", "driver": 13000, "asked": "0"}, "none", ""),
        ({"driver": 13000, "settings": {"cmake.define.FPMIX_CUDA": "OFF"}}, "none", ""),
        ({"asked": "1", "settings": {"cmake.define.FPMIX_CUDA": "OFF"}}, "error", "Leave out one"),
        ({"asked": "yes"}, "error", "is not a choice"),
    ],
    ids=str,
)
def test_the_compiler_that_a_machine_gets(build_on, machine, taken, message):
    actual, output = build_on(**machine)
    assert actual == taken and message in output, output


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_cmake_fails_if_the_kernels_are_required_and_cannot_be_built(tmp_path):
    command = "cmake", "-S", ROOT / "kernels", "-B", tmp_path, "-DFPMIX_CUDA_REQUIRED=ON"
    done = run(*command, check=False, CXX="no-such-compiler")
    assert done.returncode and "install g++" in " ".join(done.stdout.split())
