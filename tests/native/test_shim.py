"""The shim's stand-ins for the GPU's conversions, against the versions that CUDA's headers have for a CPU."""

import shutil

import pytest

from support import ROOT, run


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("nvcc") and shutil.which("c++")), reason="needs nvcc and a C++ compiler")
def test_the_shim_converts_as_cuda_does(tmp_path):
    folder = ROOT / "tests" / "cuda"
    source = ("-O2", "-std=c++17", folder / "conversions.cc")
    run("nvcc", *source, "-cudart=none", "-o", tmp_path / "cuda")
    run("c++", *source, "-I", folder / "shim", "-o", tmp_path / "shim")
    expected = run(tmp_path / "cuda").stdout.splitlines()
    assert len(expected) == 7
    assert run(tmp_path / "shim").stdout.splitlines() == expected
