"""Builds the C++ tests beside this file, and runs them under the sanitizers."""

import re
import shutil

import pytest

from builds import build, needs_the_shim
from fpmix_kernels import library
from support import ROOT, run

ADDRESS = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all -DFPMIX_GENERIC_LANES=16 -Wno-psabi"


def test_the_cpu_kernels_under_address_sanitizer():
    lines = run(build("address", "abi_test", flags=ADDRESS) / "abi_test").stdout.splitlines()
    assert [line.split(":")[0] for line in lines if line.endswith("passed")] == library.supported_isas()


@needs_the_shim
def test_the_cuda_kernels_under_address_sanitizer():
    folder = build("address", "emulated_test", flags=ADDRESS)
    assert "tests passed" in run(folder / "emulated_test", folder / "libblas_double.so").stdout


@needs_the_shim
def test_the_cuda_kernels_under_thread_sanitizer():
    folder = build("thread", "emulated_test", flags="-O1 -fsanitize=thread")
    command, options = (folder / "emulated_test", folder / "libblas_double.so"), {"TSAN_OPTIONS": "halt_on_error=1"}
    assert "tests passed" in run(*command, **options).stdout
    assert "data race" in run(*command, check=False, SHIM_WITHOUT_BARRIERS="1", **options).stdout


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("architecture", ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_the_cuda_kernels_compile_with_no_spills(architecture, tmp_path):
    if architecture not in run("nvcc", "--list-gpu-code").stdout.split():
        pytest.skip(f"this nvcc has no {architecture}")
    for source in (ROOT / "kernels" / "cuda").glob("*.cu"):
        flags = "-cubin", f"-arch={architecture}", "-std=c++17", "-ftz=true", "-fmad=false", "-Xptxas=-v"
        report = run("nvcc", *flags, "-I", ROOT / "kernels" / "include", source, "-o", tmp_path / "out").stdout
        assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", report)) == {"0"}, report
