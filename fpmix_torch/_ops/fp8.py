"""`quantize`, `dequantize` and `matmul_nt` for torch."""

import contextlib
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fpmix_kernels import formats
from fpmix_kernels.backends.portable import fp8 as portable
from fpmix_kernels.backends.selection import Work, product_of
from fpmix_kernels.formats import FORMATS, Block, QTensor, as_tile
from fpmix_torch._backends import namespace as xp
from fpmix_torch._backends import native, native_fp8, pallas
from fpmix_torch._ops import scaling

pytree.register_pytree_node(
    QTensor,
    lambda q: ([q.data, q.scale], q.block),
    lambda arrays, block: QTensor(*arrays, block),  # type: ignore[call-arg]
    serialized_type_name="fpmix.QTensor",
)


def quantize(
    x: Tensor,
    format: str,
    *,
    block: Block = None,
    scale: Any = None,
    with_transpose: bool = False,
    backend: str | None = None,
) -> Any:
    """Casts `x` to FP8 with power-of-two scales, and returns a `QTensor`, detached from autograd.

    A tile that holds inf or NaN gets a NaN scale, so a non-finite value never turns finite.

    Args:
        format: "e4m3" or "e5m2".
        block: `None` for one scale, or a tile of the last two axes: (1, -1), (1, 32), (1, 128), (128, 128).
        scale: Scales to use instead. Finite values then saturate, and the others become NaN.
        with_transpose: Returns a pair, whose second is `quantize(x.mT, ...)`, made in the same pass.
    """
    check_tensors(x=x)
    if scale is not None:
        if not torch.compiler.is_compiling():
            _check_if_known(scale)
        scale = torch.as_tensor(scale, dtype=torch.float32, device=x.device).detach()
    block = formats.check_quantize(x, format, block, scale, with_transpose)
    pair = Kernels(backend).quantize(x.detach(), format, block, True, with_transpose, scale)
    return pair if with_transpose else pair[0]


def dequantize(q: QTensor, dtype: torch.dtype = torch.float32, *, backend: str | None = None) -> Tensor:
    """`q.data * q.scale`, computed in float32 and rounded to `dtype`."""
    formats.check_qtensor("q", q)
    formats.check_float("dtype", dtype)
    check_tensors(data=q.data, scale=q.scale)
    return Kernels(backend).dequantize(q, dtype)


def matmul_nt(a: QTensor, b: QTensor, *, dtype: torch.dtype = torch.float32, backend: str | None = None) -> Tensor:
    """`a[M, K] · b[N, K]ᵀ`, scaled and summed in float32, and rounded to `dtype`."""
    formats.check_matmul(a, b)
    formats.check_float("dtype", dtype)
    check_tensors(a=a.data, a_scale=a.scale, b=b.data, b_scale=b.scale)
    return Kernels(backend).matmul_nt(a, b, dtype)


def measure(tensors: list[QTensor], scale: Any, backend: str | None = None) -> list[tuple[Tensor, Tensor]]:
    """Overflow flags and norms that together cover `tensors / scale`."""
    verdicts = []
    for device in dict.fromkeys(q.data.device for q in tensors):
        here = [q for q in tensors if q.data.device == device]
        if native.chosen(backend, device, Work("measure")) == "native":
            verdicts.append(native_fp8.measure(here, scaling.as_scale("scale", scale, device)))
        else:
            verdicts += [scaling.measure([dequantize(q, backend=backend)], scale, backend) for q in here]
    return verdicts


def check_tensors(**tensors: Any) -> None:
    for name, x in tensors.items():
        if not isinstance(x, Tensor) or x.layout != torch.strided or x.is_nested:
            raise TypeError(f"{name} must be a dense torch tensor, not {type(x).__name__}. Convert it first.")
    if len({x.device for x in tensors.values()}) > 1:
        places = ", ".join(f"{name} is on {x.device}" for name, x in tensors.items())
        raise ValueError(f"{places}. Move them to one device.")


def _check_if_known(scale: Any) -> None:
    """Reading a GPU's values would sync, and under vmap there are none. A bad scale then gives NaN."""
    with contextlib.suppress(RuntimeError):
        if not isinstance(scale, Tensor) or scale.is_cpu:
            formats.check_scale_values(np.array(torch.as_tensor(scale, dtype=torch.float64).tolist()))


class Kernels(NamedTuple):
    """The operations, for arguments that have been checked. Each chooses its own back end."""

    requested: str | None
    in_a_layer: bool = False
    """Whether the casts only feed the products. They then take the default back end if "pallas" is requested."""

    def _casts_natively(self, x: Tensor) -> bool:
        requested = None if self.in_a_layer and self.requested == "pallas" else self.requested
        return native.chosen(requested, x.device, Work("quantize")) == "native"

    def quantize(
        self, x: Tensor, format: str, block: Block, straight: bool, transposed: bool, scale: Tensor | None = None
    ) -> tuple[Any, Any]:
        if not (self._casts_natively(x) and (straight or transposed)):
            return portable.quantize_sides(xp, x, format, block, scale, straight, transposed)
        dtype = getattr(torch, FORMATS[format].dtype_name)
        lays_out = self.in_a_layer and formats.has_scales_along_rows(block) and native.uses_blas(x.device)
        flat = native_fp8.quantize(x, scale, dtype, as_tile(block), straight, transposed, lays_out)
        each = 3 if lays_out else 2
        sides = [
            formats.operand(flat[i], flat[i + 1], block, flat[i + 2] if lays_out else None)
            for i in range(0, len(flat), each)
        ]
        return sides[0] if straight else None, sides[-1] if transposed else None

    def dequantize(self, q: QTensor, dtype: torch.dtype) -> Tensor:
        if self._casts_natively(q.data):
            return native_fp8.dequantize(q.data, q.scale, as_tile(q.block), dtype)
        return portable.dequantize(xp, q, dtype)

    def matmul_nt(self, a: QTensor, b: QTensor, dtype: torch.dtype, fast_accumulation: bool = False) -> Tensor:
        name = native.chosen(self.requested, a.data.device, product_of(a, b, dtype, fast_accumulation))
        operands = a.data, a.scale, as_tile(a.block), b.data, b.scale, as_tile(b.block)
        if name == "native":
            blas_scales = formats.blas_scale_of(a), formats.blas_scale_of(b)
            return native_fp8.matmul_nt(*operands, dtype, fast_accumulation, *blas_scales)
        if name == "pallas":
            return pallas.matmul_nt(*operands, dtype)
        if native.multiplies_bf16(a.data.device):
            return self.bf16_matmul_nt(self.dequantize(a, torch.bfloat16), self.dequantize(b, torch.bfloat16), dtype)
        with without_autocast(a.data):
            return portable.matmul_nt(xp, a, b, dtype)

    def input_gradient(self, dy: QTensor, w: QTensor, dtype: torch.dtype) -> Tensor:
        return self.matmul_nt(dy, w, dtype)

    def to_bf16(self, x: Tensor) -> Tensor:
        # A copy, because a function cannot both return its input and save it.
        return x.to(torch.bfloat16, copy=True)

    def bf16_matmul_nt(self, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
        with without_autocast(a):
            if native.multiplies_bf16(a.device):
                return torch.mm(a, b.T, out_dtype=torch.float32).to(dtype)
            return (a.float() @ b.float().T).to(dtype)


def without_autocast(like: Tensor) -> Any:
    return torch.autocast("cpu" if like.is_meta else like.device.type, enabled=False)
