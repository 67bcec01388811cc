"""Fused unscale for TPUs: the portable arithmetic, on blocks that are read and written once."""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from fpmix_kernels.backends.portable import scaling as portable

_LANES, _MOST_ROWS = 128, 1024


@functools.partial(jax.jit, static_argnames="interpret")
def unscale(
    grads: list[jax.Array], add_to: list[jax.Array] | None, scale: jax.Array, add_scale: jax.Array, *, interpret: object
) -> tuple[list[jax.Array], jax.Array, jax.Array]:
    """The results, their overflow flag and their norm."""
    inverses = portable.inverse_scale(jnp, jnp.stack([scale, add_scale]))
    results, roots, units = [], [], []
    for i, grad in enumerate(grads):
        inputs = (grad,) if add_to is None else (grad, add_to[i])
        if grad.size == 0:
            results.append(jnp.zeros_like(grad, jnp.float32))
            continue
        result, root, unit = _one(inputs, inverses, interpret)
        results.append(result)
        roots.append(root)
        units.append(unit)
    if not roots:
        return results, jnp.bool(False), jnp.float32(0)
    root, unit = jnp.concatenate(roots), jnp.concatenate(units)
    return results, ~jnp.isfinite(root).all(), portable.merged_norm(jnp, root * unit, jnp.max, jnp.sum)


def _one(
    inputs: tuple[jax.Array, ...], inverses: jax.Array, interpret: object
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """One array's result, and each block's norm as `root * unit`."""
    shape, size = inputs[0].shape, inputs[0].size
    height = min(_MOST_ROWS, pl.cdiv(size, 16 * _LANES) * 16)
    blocks = pl.cdiv(size, height * _LANES)

    def as_blocks(x: jax.Array) -> jax.Array:
        # A TPU has no float16 vectors.
        x = x.astype(jnp.float32) if x.dtype == jnp.float16 else x
        return jnp.pad(x.ravel(), (0, blocks * height * _LANES - size)).reshape(-1, _LANES)

    def like(rows: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            (blocks * rows, _LANES), jnp.float32, manual_axis_type=jax.typeof(inputs[0]).manual_axis_type
        )

    values, statistic = (pl.BlockSpec((rows, _LANES), lambda i: (i, 0)) for rows in (height, 8))
    result, root, unit = pl.pallas_call(
        _kernel,
        out_shape=[like(height), like(8), like(8)],
        grid=(blocks,),
        in_specs=[pl.BlockSpec(memory_space=pltpu.SMEM), *[values] * len(inputs)],
        out_specs=[values, statistic, statistic],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
        interpret=interpret,
        name="fpmix_unscale",
    )(inverses, *map(as_blocks, inputs))
    return result.ravel()[:size].reshape(shape), root[::8, 0], unit[::8, 0]


def _kernel(inverses: jax.Ref, *refs: jax.Ref) -> None:
    *inputs, result, root, unit = refs
    terms = [portable.product(jnp, ref[...], jnp.full(ref.shape, inverses[i])) for i, ref in enumerate(inputs)]
    result[...] = x = terms[0] if len(terms) == 1 else portable.flushed(jnp, terms[0] + terms[1])
    largest, total = (functools.partial(reduce, keepdims=True) for reduce in (jnp.max, jnp.sum))
    root[...], unit[...] = (jnp.broadcast_to(y, root.shape) for y in portable.root_of_squares(jnp, x, largest, total))
