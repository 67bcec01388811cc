"""The FP8 kernels as torch operators. Their callers have checked types and shapes."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fpmix_kernels import abi, formats, library
from fpmix_torch._ops import native
from fpmix_torch._ops.native import TYPES

Tile = Sequence[int]


def _described(data: Tensor, scale: Tensor, tile: Tile) -> Any:
    """The caller keeps both tensors alive, and has made them contiguous."""
    q = formats.QTensor(data, scale, formats.as_block_of_tile(tile))
    return ctypes.pointer(formats.described(q, data.data_ptr(), scale.data_ptr()))


def measure(tensors: Sequence[formats.QTensor], scale: Tensor) -> tuple[Tensor, Tensor]:
    """For contiguous tensors."""
    table = (abi.QTensor * len(tensors))(*(_described(q.data, q.scale, formats.as_tile(q.block))[0] for q in tensors))
    found_inf, norm = scale.new_empty((), dtype=torch.bool), scale.new_empty(())
    scalars = (x.data_ptr() for x in (scale, found_inf, norm))
    native.run("measure_fp8", scale.device, table, len(tensors), *scalars, workspace=abi.NORM_WORKSPACE)
    return found_inf, norm


def _quantized(x: Tensor, given: Any, dtype: torch.dtype, tile: Tile, straight: bool, transposed: bool) -> list[Tensor]:
    """Room for the data and the scales: straight, transposed, or both in turn."""
    block = formats.as_block_of_tile(tile)
    shapes = ([x.shape] if straight else []) + ([formats.transposed_shape(x.shape)] if transposed else [])
    return [
        x.new_empty(shape, dtype=kind)
        for data in shapes
        for shape, kind in ((data, dtype), (formats.grid_shape(data, block), torch.float32))
    ]


def _quantize(x: Tensor, given: Any, dtype: torch.dtype, tile: Tile, straight: bool, transposed: bool) -> list[Tensor]:
    results = _quantized(x, given, dtype, tile, straight, transposed)
    first = _described(results[0], results[1], tile) if straight else None
    second = _described(results[-2], results[-1], tile) if transposed else None
    if given is None and x.ndim > 1 and not x.is_contiguous() and x.mT.is_contiguous():
        x, first, second = x.mT, second, first
    x, given = x.contiguous(), None if given is None else given.contiguous()
    scales = None if given is None else given.data_ptr()
    native.run("quantize", x.device, x.data_ptr(), TYPES[x.dtype], scales, first, second)
    return results


def _dequantized(data: Tensor, scale: Tensor, tile: Tile, dtype: torch.dtype) -> Tensor:
    return data.new_empty(data.shape, dtype=dtype)


def _dequantize(data: Tensor, scale: Tensor, tile: Tile, dtype: torch.dtype) -> Tensor:
    data, scale, out = data.contiguous(), scale.contiguous(), _dequantized(data, scale, tile, dtype)
    native.run("dequantize", data.device, _described(data, scale, tile), out.data_ptr(), TYPES[dtype])
    return out


def multiplied(a: Tensor, _: Tensor, __: Tile, b: Tensor, ___: Tensor, ____: Tile, dtype: torch.dtype) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[0]), dtype=dtype)


def _matmul_nt(
    a: Tensor, a_scale: Tensor, a_tile: Tile, b: Tensor, b_scale: Tensor, b_tile: Tile, dtype: torch.dtype
) -> Tensor:
    a, a_scale, b, b_scale = (x.contiguous() for x in (a, a_scale, b, b_scale))
    # cuBLASLt wants 16 bytes.
    a, a_scale, b, b_scale = (x.clone() if x.data_ptr() % 16 else x for x in (a, a_scale, b, b_scale))
    out = multiplied(a, a_scale, a_tile, b, b_scale, b_tile, dtype)
    operands = _described(a, a_scale, a_tile), _described(b, b_scale, b_tile)
    workspace = library.matmul_workspace(a.device.type, operands[0][0], operands[1][0], TYPES[dtype])
    native.run("matmul_nt", a.device, *operands, out.data_ptr(), TYPES[dtype], 0, workspace=workspace)
    return out


quantize = native.define(
    "quantize(Tensor x, Tensor? given, ScalarType dtype, int[] tile, bool straight, bool transposed) -> Tensor[]",
    _quantize,
    _quantized,
)
dequantize = native.define(
    "dequantize(Tensor data, Tensor scale, int[] tile, ScalarType dtype) -> Tensor", _dequantize, _dequantized
)
MATMUL_NT = (
    "matmul_nt(Tensor a, Tensor a_scale, int[] a_tile, Tensor b, Tensor b_scale, int[] b_tile, ScalarType dtype) "
    "-> Tensor"
)
matmul_nt = native.define(MATMUL_NT, _matmul_nt, multiplied)
