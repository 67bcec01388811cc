"""The Pallas kernels as torch operators. They reach JAX through DLPack, and load it at their first use."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fpmix_kernels.formats import as_block_of_tile, dtype_name
from fpmix_torch._backends import native, native_fp8, native_scaling


def _to_jax(x: Tensor) -> Any:
    import jax

    # As integers, which every version of DLPack knows. Both sides order their streams as they hand over.
    raw = x.detach().contiguous().view(torch.uint8) if x.itemsize == 1 else x.detach().contiguous()
    # torch exports only from the current device.
    with torch.cuda.device_of(x):
        return jax.dlpack.from_dlpack(raw.clone() if raw.data_ptr() % 64 else raw).view(dtype_name(x.dtype))


def _to_torch(x: Any) -> Tensor:
    # A copy, made after JAX is done: it then has no more use for the tensors that it borrowed.
    return torch.from_dlpack(x.block_until_ready()).clone()


def _unscale(grads: list[Tensor], scale: Tensor, add_to: list[Tensor], add_scale: Tensor) -> Any:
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

    blocks = as_block_of_tile(a_tile), as_block_of_tile(b_tile)
    arrays = map(_to_jax, (a, a_scale, b, b_scale))
    result = matmul_nt(*arrays, blocks=blocks, dtype=dtype_name(dtype), hopper=a.is_cuda, interpret=a.is_cpu)
    return _to_torch(result).to(a.device)


unscale = native.define(f"pallas_{native_scaling.UNSCALE}", _unscale, native_scaling.unscaled_like)
matmul_nt = native.define(f"pallas_matmul_nt({native_fp8.OPERANDS}) -> Tensor", _matmul_nt, native_fp8.multiplied)
