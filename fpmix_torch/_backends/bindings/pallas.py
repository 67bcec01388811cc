"""The Pallas kernels as torch operators. They reach JAX through DLPack, and load it at their first use."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fpmix_kernels.backends.native.arguments import as_block, as_tile
from fpmix_kernels.backends.table import PALLAS
from fpmix_kernels.formats import QTensor, dtype_name
from fpmix_torch._backends import native_fp8, native_scaling, operators
from fpmix_torch._backends.bindings.base import Binding, Tensors

if TYPE_CHECKING:
    import jax


class Pallas(Binding):
    backend = PALLAS

    def matmul_nt(self, a: QTensor[Tensor], b: QTensor[Tensor], dtype: torch.dtype, fast_accumulation: bool) -> Tensor:
        return _matmul_nt_operator(a.data, a.scale, as_tile(a.block), b.data, b.scale, as_tile(b.block), dtype)

    def unscale(
        self, grads: Tensors, scale: Tensor, add_to: Tensors, add_scale: Tensor
    ) -> tuple[Tensors, Tensor, Tensor]:
        return _unscale_operator(grads, scale, add_to, add_scale)


BINDING = Pallas()


def _to_jax(x: Tensor) -> "jax.Array":
    import jax

    # As integers, which every version of DLPack knows. Both sides order their streams as they hand over.
    raw = x.detach().contiguous().view(torch.uint8) if x.itemsize == 1 else x.detach().contiguous()
    # torch exports only from the current device.
    with torch.cuda.device_of(x):
        return jax.dlpack.from_dlpack(raw.clone() if raw.data_ptr() % 64 else raw).view(dtype_name(x.dtype))


def _to_torch(x: "jax.Array") -> Tensor:
    # A copy, made after JAX is done: it then has no more use for the tensors that it borrowed.
    return torch.from_dlpack(x.block_until_ready()).clone()


def _unscale(
    grads: list[Tensor], scale: Tensor, add_to: list[Tensor], add_scale: Tensor
) -> tuple[Tensors, Tensor, Tensor]:
    from fpmix_kernels.backends.pallas.unscale import unscale

    arrays = list(map(_to_jax, grads)), list(map(_to_jax, add_to)) or None, _to_jax(scale), _to_jax(add_scale)
    results, found_inf, norm = unscale(*arrays, interpret=True)
    out = [x.copy_(_to_torch(y)) for x, y in zip(native_scaling.results_like(grads), results, strict=True)]
    return out, _to_torch(found_inf), _to_torch(norm)


def _matmul_nt(
    a: Tensor,
    a_scale: Tensor,
    a_tile: Sequence[int],
    b: Tensor,
    b_scale: Tensor,
    b_tile: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    from fpmix_kernels.backends.pallas.matmul import matmul_nt

    blocks = as_block(a_tile), as_block(b_tile)
    arrays = map(_to_jax, (a, a_scale, b, b_scale))
    result = matmul_nt(*arrays, blocks=blocks, dtype=dtype_name(dtype), hopper=a.is_cuda, interpret=a.is_cpu)
    return _to_torch(result).to(a.device)


_unscale_operator = operators.define(f"pallas_{native_scaling.UNSCALE}", _unscale, native_scaling.unscaled_like)
_matmul_nt_operator = operators.define(
    f"pallas_matmul_nt({native_fp8.OPERANDS}) -> Tensor", _matmul_nt, native_fp8.multiplied
)
