"""The FP8 product in Pallas: pads the operands, lines up their scales, and calls the platform's kernel."""

import functools

import jax
import jax.numpy as jnp

from fpmix_kernels.backends.pallas.tile import TILE
from fpmix_kernels.formats import Block, QTensor


@functools.partial(jax.jit, static_argnames=("blocks", "dtype", "hopper", "interpret"))
def matmul_nt(
    a: jax.Array,
    a_scale: jax.Array,
    b: jax.Array,
    b_scale: jax.Array,
    *,
    blocks: tuple[Block, Block],
    dtype: str,
    hopper: bool,
    interpret: object,
) -> jax.Array:
    """For any tiles but (1, 32). The kernels take a scale for each row and each 128 of K."""
    if 0 in (*a.shape, *b.shape):
        return jnp.zeros((len(a), len(b)), dtype)
    operands = [x for q in (QTensor(a, a_scale, blocks[0]), QTensor(b, b_scale, blocks[1])) for x in _lined_up(q)]
    # Each platform has a dialect of its own, which is slow to load.
    if hopper:
        from fpmix_kernels.backends.pallas.matmul_hopper import product
    else:
        from fpmix_kernels.backends.pallas.matmul_tpu import product
    return product(*operands, interpret=interpret)[: len(a), : len(b)].astype(dtype)


def _lined_up(q: QTensor[jax.Array]) -> tuple[jax.Array, jax.Array]:
    """The codes padded to whole tiles, and the scales as [K / 128, rows]."""
    rows, k = q.data.shape
    data = jnp.pad(q.data, ((0, -rows % TILE), (0, -k % TILE)))
    scale = jnp.repeat(q.scale, TILE, 0)[:rows] if q.block == (TILE, TILE) else q.scale
    scale = jnp.broadcast_to(scale, (rows, data.shape[1] // TILE))
    return data, jnp.pad(scale, ((0, -rows % TILE), (0, 0))).T
