"""The FP8 kernels as torch operators. Their callers have checked types and shapes."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fpmix_kernels import abi, formats, library
from fpmix_torch._ops import native
from fpmix_torch._ops.native import TYPES

_FORMAT_CODES = {getattr(torch, format.dtype_name): format.code for format in formats.FORMATS.values()}
Tile = Sequence[int]


def _described(data: Tensor, scale: Tensor, tile: Tile) -> Any:
    """The caller keeps both tensors alive, and has made them contiguous."""
    shape = formats.as_matrices(data.shape)
    return ctypes.pointer(abi.QTensor(data.data_ptr(), scale.data_ptr(), _FORMAT_CODES[data.dtype], *shape, *tile))


def measure(tensors: Sequence[formats.QTensor], scale: Tensor) -> tuple[Tensor, Tensor]:
    """For contiguous tensors."""
    table = (abi.QTensor * len(tensors))(*(_described(q.data, q.scale, formats.as_tile(q.block))[0] for q in tensors))
    found_inf, norm = scale.new_empty((), dtype=torch.bool), scale.new_empty(())
    scalars = (x.data_ptr() for x in (scale, found_inf, norm))
    library.load().fpmix_measure_fp8(table, len(tensors), *scalars, native.threads())
    return found_inf, norm


def _quantized(x: Tensor, given: Any, dtype: torch.dtype, tile: Tile, straight: bool, transposed: bool) -> list[Tensor]:
    """Room for the data and the scales: straight, transposed, or both in turn."""
    block = (tile[0], tile[1] or -1) if tile[0] else None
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
    library.load().fpmix_quantize(x.data_ptr(), TYPES[x.dtype], scales, first, second, native.threads())
    return results


def _dequantized(data: Tensor, scale: Tensor, tile: Tile, dtype: torch.dtype) -> Tensor:
    return data.new_empty(data.shape, dtype=dtype)


def _dequantize(data: Tensor, scale: Tensor, tile: Tile, dtype: torch.dtype) -> Tensor:
    data, scale, out = data.contiguous(), scale.contiguous(), _dequantized(data, scale, tile, dtype)
    library.load().fpmix_dequantize(_described(data, scale, tile), out.data_ptr(), TYPES[dtype], native.threads())
    return out


def _multiplied(a: Tensor, _: Tensor, __: Tile, b: Tensor, ___: Tensor, ____: Tile, dtype: torch.dtype) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[0]), dtype=dtype)


def _matmul_nt(
    a: Tensor, a_scale: Tensor, a_tile: Tile, b: Tensor, b_scale: Tensor, b_tile: Tile, dtype: torch.dtype
) -> Tensor:
    a, a_scale, b, b_scale = (x.contiguous() for x in (a, a_scale, b, b_scale))
    out = _multiplied(a, a_scale, a_tile, b, b_scale, b_tile, dtype)
    operands = _described(a, a_scale, a_tile), _described(b, b_scale, b_tile)
    library.load().fpmix_matmul_nt(*operands, out.data_ptr(), TYPES[dtype], native.threads())
    return out


quantize = native.define(
    "quantize(Tensor x, Tensor? given, ScalarType dtype, int[] tile, bool straight, bool transposed) -> Tensor[]",
    _quantize,
    _quantized,
)
dequantize = native.define(
    "dequantize(Tensor data, Tensor scale, int[] tile, ScalarType dtype) -> Tensor", _dequantize, _dequantized
)
matmul_nt = native.define(
    "matmul_nt(Tensor a, Tensor a_scale, int[] a_tile, Tensor b, Tensor b_scale, int[] b_tile, ScalarType dtype) "
    "-> Tensor",
    _matmul_nt,
    _multiplied,
)
