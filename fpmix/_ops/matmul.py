"""The product of two FP8 matrices, as an operation."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from fpmix._backends import ffi
from fpmix._backends.native import Target
from fpmix._ops import partitioned_matmul
from fpmix._ops.casts import as_stored, tile_attribute
from fpmix._ops.primitive import Batch, Function, Operation, mapped
from fpmix_kernels import formats
from fpmix_kernels.backends.native import library
from fpmix_kernels.backends.portable import blas_scales
from fpmix_kernels.backends.portable import fp8 as portable
from fpmix_kernels.backends.selection import FIRST_WITH_FP8, Request, Work
from fpmix_kernels.formats import QTensor

_NT = (((1,), (1,)), ((), ()))


@dataclasses.dataclass(frozen=True)
class Matmul(Operation):
    """Takes the codes and scales of `a[M, K]`, then of `b[N, K]`."""

    request: Request
    work: Work
    follows_b: bool = True
    """Whether the sharding of `b` spreads to `a` and to the result."""

    def portable(self, *arrays: Any) -> list[Any]:
        return self._with(_in_float32, *arrays)

    def outline(self, a: Any, _: Any, b: Any, __: Any) -> list[Any]:
        return [jax.lax.dot_general(a, b, _NT, preferred_element_type=self.work.dtype)]

    def compiled_for(self, target: Target, batch: Batch) -> Function:
        if self._suits_xlas_dot(target):
            return mapped(functools.partial(self._with, in_fp8), batch)
        name = target.choose(self.request, self.work, has_rule=True).name
        if name == "portable":
            return mapped(functools.partial(self._with, _in_float32 if target.platform == "cpu" else in_bf16), batch)
        kernel = functools.partial(_pallas if name == "pallas" else _native, target.platform, self.work)
        if target.follows_rules:
            return functools.partial(partitioned_matmul.multiply, kernel, self.work.blocks, self.follows_b, batch)
        return mapped(functools.partial(self._with, lambda _, a, b: kernel(a, b)), batch)

    def _suits_xlas_dot(self, target: Target) -> bool:
        """Where a rule of ours cannot serve, XLA still partitions its own dot, which takes no scales along K."""
        if not target.is_partitioned or target.follows_rules or self.request.name is not None:
            return False
        has_fp8 = target.platform == "cuda" and (target.capability or FIRST_WITH_FP8) >= FIRST_WITH_FP8
        return has_fp8 and not any(map(formats.has_scales_along_rows, self.work.blocks))

    def _with(self, multiply: Any, a: Any, a_scale: Any, b: Any, b_scale: Any) -> list[Any]:
        a_block, b_block = self.work.blocks
        return [multiply(self.work, QTensor(a, a_scale, a_block), QTensor(b, b_scale, b_block))]


def bf16_matmul_nt(a: jax.Array, b: jax.Array, dtype: Any) -> jax.Array:
    """Sums in float32."""
    return jax.lax.dot_general(a, b, _NT, preferred_element_type=_written_as(dtype)).astype(dtype)


def in_bf16(work: Work, a: QTensor, b: QTensor) -> jax.Array:
    left, right = (portable.dequantize(jnp, q, jnp.bfloat16) for q in (a, b))
    return bf16_matmul_nt(left, right, work.dtype)


def in_fp8(work: Work, a: QTensor, b: QTensor) -> jax.Array:
    """XLA's own FP8 product of the codes. It fuses the scales into whatever reads the result."""
    # On FP8 operands, the precision only says whether to accumulate fast.
    precision = jax.lax.Precision.DEFAULT if work.fast_accumulation else jax.lax.Precision.HIGHEST
    sums = jax.lax.dot_general(a.data, b.data, _NT, precision, preferred_element_type=_written_as(work.dtype))
    return portable.times_scales(jnp, as_stored(sums), a.scale, b.scale.T).astype(work.dtype)


def _written_as(dtype: Any) -> Any:
    """Sums beyond float16's range must survive until they are scaled."""
    return jnp.bfloat16 if jnp.dtype(dtype) == jnp.bfloat16 else jnp.float32


def _in_float32(work: Work, a: QTensor, b: QTensor) -> jax.Array:
    return as_stored(portable.matmul_nt(jnp, a, b, work.dtype)).astype(work.dtype)


def _pallas(platform: str, work: Work, a: QTensor, b: QTensor) -> jax.Array:
    from fpmix_kernels.backends.pallas.matmul import matmul_nt

    options = {"blocks": (a.block, b.block), "dtype": work.dtype, "hopper": platform == "cuda"}
    return matmul_nt(a.data, a.scale, b.data, b.scale, **options, interpret=platform == "cpu")


def _native(platform: str, work: Work, a: QTensor, b: QTensor) -> jax.Array:
    arrays = [a.data, a.scale, b.data, b.scale]
    if (
        library.uses_blas(platform)
        and formats.has_scales_along_rows(a.block)
        and formats.has_scales_along_rows(b.block)
    ):
        # As operations of XLA's own, which it fuses with the cast and shares among products.
        arrays += [blas_scales.laid_out(jnp, q) for q in (a, b)]
    operands = formats.described(a), formats.described(b)
    workspace = library.matmul_workspace(platform, *operands, formats.FLOATS[work.dtype])
    result = jax.ShapeDtypeStruct((len(a.data), len(b.data)), work.dtype)
    tiles = {"a_tile": tile_attribute(a.block), "b_tile": tile_attribute(b.block)}
    call = ffi.call(platform, "matmul_nt", result, workspace=workspace)
    return call(*arrays, **tiles, fast_accumulation=work.fast_accumulation)
