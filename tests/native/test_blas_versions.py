"""What the CUDA library makes of a cuBLASLt that is old, or is not one."""

import ctypes
import shutil
from pathlib import Path

import numpy as np
import pytest

from builds import needs_the_shim
from fpmix_kernels import abi
from fpmix_kernels.backends.native import library

pytestmark = needs_the_shim


@pytest.fixture
def opened(emulated_library, tmp_path):
    """Opens a fresh copy of the library, since each keeps the first cuBLASLt that it finds."""
    built = Path(emulated_library._name)
    return lambda blas: library.open_file(Path(shutil.copy(built, tmp_path)), str(built.with_name(blas)))


def product_of_ones(kernels, tile):
    codes, scales = np.full((1, 32), 0x38, np.uint8), np.ones(1, np.float32)
    q = ctypes.byref(abi.QTensor(codes.ctypes.data, scales.ctypes.data, abi.E4M3, 1, 1, 32, *tile))
    out, workspace = np.zeros(4, np.float32), np.empty(kernels.fpmix_matmul_workspace(q, q, abi.F32), np.uint8)
    context = abi.Context(workspace=workspace.ctypes.data, workspace_bytes=workspace.size)
    kernels.fpmix_matmul_nt(q, q, out.ctypes.data, abi.F32, 0, ctypes.byref(context))
    return out[0]


def test_an_old_library_lacks_the_newer_scales(opened, monkeypatch):
    monkeypatch.setenv("BLAS_DOUBLE_VERSION", "120804")
    kernels = opened("libblas_double.so")
    assert product_of_ones(kernels, (0, 0)) == product_of_ones(kernels, (1, 32)) == 32
    for tile in ((1, 0), (1, 128)):
        with pytest.raises(RuntimeError, match=r"cuBLASLt has no FP8 product for these scales before cuBLAS 12\.9"):
            product_of_ones(kernels, tile)


def test_a_library_without_the_functions_is_not_used(opened):
    kernels = opened("libfpmix_emulated.so")
    with pytest.raises(RuntimeError, match="cuBLASLt was not found"):
        product_of_ones(kernels, (0, 0))
    with pytest.raises(RuntimeError, match="this cuBLASLt has no cublasLt"):
        kernels.fpmix_open_blas(b"libm.so.6")
