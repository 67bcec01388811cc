"""The FP8 product for TPUs."""

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from fpmix_kernels.backends.pallas.tile import TILE


def product(a: jax.Array, a_scale: jax.Array, b: jax.Array, b_scale: jax.Array, *, interpret: object) -> jax.Array:
    m, n = (next(size for size in (512, 256, TILE) if len(x) % size == 0) for x in (a, b))
    return pl.pallas_call(
        _kernel,
        out_shape=jax.ShapeDtypeStruct((len(a), len(b)), jnp.float32, manual_axis_type=jax.typeof(a).manual_axis_type),
        grid=(len(a) // m, len(b) // n, len(a_scale)),
        in_specs=[
            pl.BlockSpec((m, TILE), lambda i, j, k: (i, k)),
            pl.BlockSpec((None, m, 1), lambda i, j, k: (k, i, 0)),
            pl.BlockSpec((n, TILE), lambda i, j, k: (j, k)),
            pl.BlockSpec((None, 1, n), lambda i, j, k: (k, 0, j)),
        ],
        out_specs=pl.BlockSpec((m, n), lambda i, j, k: (i, j)),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "arbitrary")),
        interpret=interpret,
        name="fpmix_matmul_nt",
    )(a, a_scale[:, :, None], b, b_scale[:, None, :])


def _kernel(a: jax.Ref, a_scale: jax.Ref, b: jax.Ref, b_scale: jax.Ref, out: jax.Ref) -> None:
    @pl.when(pl.program_id(2) == 0)
    def _() -> None:
        out[...] = jnp.zeros_like(out)

    # Every FP8 value is exact in bfloat16, which every TPU multiplies.
    left, right = (x[...].astype(jnp.bfloat16) for x in (a, b))
    part = jax.lax.dot_general(left, right, (((1,), (1,)), ((), ())), preferred_element_type=jnp.float32)
    out[...] += part * (a_scale[...] * b_scale[...])
