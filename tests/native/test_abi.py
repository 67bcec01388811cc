"""Builds the C++ tests beside this file, and runs them under the sanitizers."""

import shutil

import pytest

from fpmix_kernels import library
from support import ROOT, run


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_the_c_abi_under_address_sanitizer(tmp_path):
    flags = "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all -DFPMIX_GENERIC_LANES=16 -Wno-psabi"
    options = ["-DFPMIX_XLA=OFF", "-DFPMIX_CUDA=OFF", "-DFPMIX_TESTS=ON", f"-DCMAKE_CXX_FLAGS={flags}"]
    run("cmake", "-S", ROOT / "kernels", "-B", tmp_path, *options)
    run("cmake", "--build", tmp_path, "--parallel", 2, "--target", "abi_test")
    lines = run(tmp_path / "tests" / "abi_test").stdout.splitlines()
    assert [line.split(":")[0] for line in lines if line.endswith("passed")] == library.supported_isas()
