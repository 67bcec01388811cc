"""Builds the C++ tests beside this file, and runs them under the sanitizers."""

import re
import shutil

import pytest

from builds import build, needs_the_shim
from fpmix_kernels.backends.native import library
from support import ROOT, run

pytestmark = pytest.mark.slow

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


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_cuda_kernels_compile_for_a_gpu_with_no_bf16(tmp_path):
    for source in (ROOT / "kernels" / "cuda").glob("*.cu"):
        run(
            "nvcc",
            "-ptx",
            "-arch=sm_75",
            "-std=c++17",
            "-I",
            ROOT / "kernels" / "include",
            source,
            "-o",
            tmp_path / "out",
        )
        assert ".target sm_75" in (tmp_path / "out").read_text()


@pytest.mark.skipif(not shutil.which("nvcc") or not shutil.which("cmake"), reason="needs nvcc and CMake")
def test_a_second_build_keeps_the_gpus_of_the_first(tmp_path):
    for _ in range(2):
        run("cmake", "-S", ROOT / "kernels", "-B", tmp_path, "-DFPMIX_XLA=OFF", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON")
        assert {"80", "89", "90"} <= set(re.findall(r"sm_(\d+)", (tmp_path / "compile_commands.json").read_text()))
