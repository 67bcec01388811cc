"""The FP8 product for Hopper: `wgmma` on tiles that a pipeline copies to shared memory ahead of it.

Each 128 of K is summed by the tensor cores, then scaled and added in float32. That applies blockwise
scales, and keeps the cores' short accumulator from losing bits over a long K.
"""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from fpmix_kernels.backends.pallas.tile import TILE

_ROWS, _STAGES = 64, 4
# Before jax 0.11, `load` takes an index besides the reference.
_INDEX = inspect.signature(plgpu.load).parameters.get("idx")
_NO_INDEX = ((),) if _INDEX and _INDEX.default is _INDEX.empty else ()


def product(a: jax.Array, a_scale: jax.Array, b: jax.Array, b_scale: jax.Array, *, interpret: object) -> jax.Array:
    if a.dtype != b.dtype:
        # Pallas has no wgmma of two formats. Both are exact in bfloat16, which runs at half the rate.
        a, b = a.astype(jnp.bfloat16), b.astype(jnp.bfloat16)
    return plgpu.kernel(
        _kernel,
        out_type=jax.ShapeDtypeStruct((len(a), len(b)), jnp.float32, manual_axis_type=jax.typeof(a).manual_axis_type),
        grid=(len(a) // _ROWS, len(b) // TILE),
        grid_names=("rows", "columns"),
        interpret=interpret or None,
    )(a, a_scale, b, b_scale)


def _kernel(a: jax.Ref, a_scale: jax.Ref, b: jax.Ref, b_scale: jax.Ref, out: jax.Ref) -> None:
    i, j = jax.lax.axis_index("rows"), jax.lax.axis_index("columns")
    rows, columns, shape = pl.ds(i * _ROWS, _ROWS), pl.ds(j * TILE, TILE), (_ROWS, TILE)
    swizzled = plgpu.TilingTransform((8, TILE // a.dtype.itemsize)), plgpu.SwizzleTransform(TILE)

    def spread(scales: Any, axis: int) -> jax.Array:
        loaded = plgpu.load(scales, *_NO_INDEX, layout=plgpu.Layout.WGMMA.reduce(1 - axis), optimized=False)
        return plgpu.layout_cast(jax.lax.broadcast_in_dim(loaded, shape, (axis,)), plgpu.Layout.WGMMA)

    def step(indices: tuple[jax.Array, ...], a_tile: jax.Ref, b_tile: Any, total: jax.Array) -> jax.Array:
        def multiply(accumulator: Any) -> jax.Array:
            plgpu.wgmma(accumulator, a_tile, b_tile.transpose((1, 0)))
            # Reading it waits for the product, so the pipeline may then reuse both tiles.
            return accumulator[...]

        scale = spread(a_scale.at[indices[0], rows], 0) * spread(b_scale.at[indices[0], columns], 1)
        return total + pl.run_scoped(multiply, plgpu.ACC(shape, jnp.float32)) * scale

    out[rows, columns] = plgpu.emit_pipeline(
        step,
        grid=(a_scale.shape[0],),
        in_specs=[
            plgpu.BlockSpec((_ROWS, TILE), lambda k: (i, k), transforms=swizzled),
            plgpu.BlockSpec((TILE, TILE), lambda k: (j, k), transforms=swizzled),
        ],
        max_concurrent_steps=_STAGES,
        init_carry=plgpu.layout_cast(jnp.zeros(shape, jnp.float32), plgpu.Layout.WGMMA),
    )(a, b)
