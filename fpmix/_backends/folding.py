"""Folded matrices, whose rows and columns each keep two axes: `[outer rows, rows, outer columns, columns]`.

XLA cannot merge two axes if the second is sharded, as are the tokens of `[batch, tokens]` under sequence parallelism.
It would gather the array first, in its wide type. So on several devices a layer leaves that pair unmerged, and each
device flattens its own shard. No tile spans two outer indices, so codes and scales are those of the flat matrix.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from fpmix_kernels.backends.portable import quantization
from fpmix_kernels.contraction import Dimensions, transposed
from fpmix_kernels.formats import FORMATS, Block, QTensor, Sides, has_scales_along_rows, is_square

Operand = QTensor[jax.Array]


def is_folded(matrix: jax.Array) -> bool:
    return matrix.ndim == 4


def nt(matrix: jax.Array) -> Dimensions:
    """The dimension numbers of `a[M, K] · b[N, K]ᵀ`, for matrices that are folded or flat, as this one is."""
    columns = (2, 3) if is_folded(matrix) else (1,)
    return (columns, columns), ((), ())


def flat(x: jax.Array) -> jax.Array:
    """Of a matrix or its scales."""
    return x.reshape(x.shape[0] * x.shape[1], x.shape[2] * x.shape[3]) if is_folded(x) else x


def flat_product(kernel: Callable[[Operand, Operand], jax.Array], a: Operand, b: Operand) -> jax.Array:
    """Runs a kernel that takes only flat matrices."""
    if not is_folded(a.data):
        return kernel(a, b)
    y = kernel(*(QTensor(flat(q.data), flat(q.scale), q.block) for q in (a, b)))
    return y.reshape(*a.data.shape[:2], *b.data.shape[:2])


def quantize(
    x: jax.Array,
    format: str,
    block: Block,
    straight: bool,
    with_transpose: bool,
    settle: Callable[[jax.Array], jax.Array] = lambda codes: codes,
) -> Sides[jax.Array]:
    """`quantization.quantize`, of a folded float32 matrix."""
    first = _cast(x, format, block)
    first = QTensor(settle(first.data), first.scale, block)
    if not with_transpose:
        return first, None
    if FORMATS[format].packing > 1:
        second = _cast(transposed(jnp, x), format, block)
    elif is_square(block):
        second = QTensor(transposed(jnp, first.data), transposed(jnp, first.scale), block)
    else:
        second = _cast(transposed(jnp, x), format, block)
        second = QTensor(transposed(jnp, settle(transposed(jnp, second.data))), second.scale, block)
    return first if straight else None, second


def dequantize(q: Operand, dtype: DTypeLike) -> jax.Array:
    """Of a matrix that is folded or flat."""
    return _as_grid(quantization.dequantize(jnp, jax.tree.map(_as_grid, q), jnp.dtype(dtype)))


def matmul_nt(a: Operand, b: Operand, dtype: DTypeLike) -> jax.Array:
    """`quantization.matmul_nt`, of matrices that are folded or flat."""
    if not is_folded(a.data):
        return quantization.matmul_nt(jnp, a, b, jnp.dtype(dtype))
    left, right = dequantize(a, jnp.float32), dequantize(b, jnp.float32)
    terms = min(left.shape[-1], right.shape[-1])  # One of them may have been padded to whole bytes.
    return jax.lax.dot_general(left[..., :terms], right[..., :terms], nt(left)).astype(dtype)


def _cast(x: jax.Array, format: str, block: Block) -> Operand:
    def cast(x: jax.Array, block: Block) -> tuple[jax.Array, jax.Array]:
        q, _ = quantization.quantize(jnp, x, format, block, None, True, False)
        assert q is not None
        return q.data, q.scale

    if block is None:
        return QTensor(*cast(x, None), None)
    if has_scales_along_rows(block):
        codes, scales = cast(_as_grid(x), block)
        return QTensor(_as_grid(codes), _as_grid(scales), block)
    codes, scales = jax.vmap(jax.vmap(functools.partial(cast, block=None)))(x)
    return QTensor(codes, scales[:, :, None, None], block)


def _as_grid(x: jax.Array) -> jax.Array:
    """A folded matrix as a grid of flat ones, or back. A flat matrix or a single scale stays as it is."""
    return x.swapaxes(1, 2) if is_folded(x) else x
