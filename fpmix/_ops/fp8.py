"""`quantize`, `dequantize` and `matmul_nt` for JAX."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from fpmix._ops import native
from fpmix_kernels import formats, library
from fpmix_kernels.backend import Work, product_of
from fpmix_kernels.formats import FORMATS, Block, QTensor
from fpmix_kernels.portable import fp8 as portable

jax.tree_util.register_dataclass(QTensor, data_fields=["data", "scale"], meta_fields=["block"])

# The name scope around a product that is FP8 already, so that a policy leaves it.
SCOPE = "fpmix_fp8"


def quantize(
    x: Any,
    format: str,
    *,
    block: Block = None,
    scale: Any = None,
    with_transpose: bool = False,
    backend: str | None = None,
) -> Any:
    """Casts `x` to FP8 with power-of-two scales, and returns a `QTensor`. It has no derivative.

    A tile that holds inf or NaN gets a NaN scale, so a non-finite value never turns finite.

    Args:
        format: "e4m3" or "e5m2".
        block: `None` for one scale, or a tile of the last two axes: (1, -1), (1, 32), (1, 128), (128, 128).
        scale: Scales to use instead. Finite values then saturate, and the others become NaN.
        with_transpose: Returns a pair, whose second is `quantize(x.mT, ...)`, made in the same pass.
    """
    if scale is not None:
        if not any(isinstance(s, jax.core.Tracer) for s in jax.tree.leaves(scale)):
            formats.check_scale_values(np.asarray(scale, np.float64))
        scale = jnp.asarray(scale, jnp.float32)
    x = jnp.asarray(x)
    block = formats.check_quantize(x, format, block, scale, with_transpose)
    pair = Kernels(backend).quantize(x, format, block, True, with_transpose, scale)
    return pair if with_transpose else pair[0]


def dequantize(q: QTensor, dtype: Any = jnp.float32, *, backend: str | None = None) -> jax.Array:
    """`q.data * q.scale`, computed in float32 and rounded to `dtype`."""
    formats.check_qtensor("q", q)
    return Kernels(backend).dequantize(q, _as_dtype(dtype))


def matmul_nt(a: QTensor, b: QTensor, *, dtype: Any = jnp.float32, backend: str | None = None) -> jax.Array:
    """`a[M, K] · b[N, K]ᵀ`, scaled and summed in float32, and rounded to `dtype`."""
    formats.check_matmul(a, b)
    with jax.named_scope(SCOPE):
        return Kernels(backend).matmul_nt(a, b, _as_dtype(dtype))


def _as_dtype(dtype: Any) -> Any:
    formats.check_float("dtype", dtype)
    return jnp.dtype(dtype)


def _tile(block: Block) -> np.ndarray:
    return np.array(formats.as_tile(block), np.int64)


def _without_derivative(function: Any, *arrays: Any) -> Any:
    """Bit operations have a derivative of zero, which would be silently wrong."""

    def refuse(*_: Any) -> Any:
        raise TypeError(
            "an FP8 cast has no derivative, and so an FP8 product has only a first one. For a gradient penalty, "
            "give its layers a rule for bf16. In place of quantize and matmul_nt, differentiate fpmix.ops.dot."
        )

    guarded = jax.custom_jvp(function)
    guarded.defjvp(refuse)
    return guarded(*arrays)


@dataclasses.dataclass(frozen=True)
class Kernels:
    """The operations, for arguments that have been checked. Each chooses its own back end."""

    requested: str | None
    only_products: bool = False
    """Lets the casts take the default, if "pallas" is requested."""

    def _for_casts(self) -> str:
        requested = None if self.only_products and self.requested == "pallas" else self.requested
        return native.choose(requested, Work("quantize")).name

    def quantize(
        self, x: Any, format: str, block: Block, straight: bool, transposed: bool, scale: Any = None
    ) -> tuple[Any, Any]:
        made = _quantize(self._for_casts(), format, block, straight, transposed, x, scale)
        return made[0] if straight else None, made[-1] if transposed else None

    def dequantize(self, q: QTensor, dtype: Any) -> jax.Array:
        return _dequantize(self._for_casts(), dtype, q)

    def matmul_nt(self, a: QTensor, b: QTensor, dtype: Any) -> jax.Array:
        return _matmul_nt(native.choose(self.requested, product_of(a, b, dtype)).name, dtype, a, b)

    def to_bf16(self, x: jax.Array) -> jax.Array:
        # Under jit, XLA would drop a bare cast that the product widens again.
        return jax.lax.reduce_precision(x.astype(jnp.float32), exponent_bits=8, mantissa_bits=7).astype(jnp.bfloat16)

    def bf16_matmul_nt(self, a: jax.Array, b: jax.Array, dtype: Any) -> jax.Array:
        return jnp.matmul(a, b.T, preferred_element_type=jnp.float32).astype(dtype)


# Each is jitted: outside jit, a bare FFI call is compiled again every time.


@functools.partial(jax.jit, static_argnums=range(5), inline=True)
def _quantize(backend: str, format: str, block: Block, straight: bool, transposed: bool, x: Any, scale: Any) -> Any:
    sides = [flip for flip, wanted in ((False, straight), (True, transposed)) if wanted]

    def run(x: Any, scale: Any) -> list[QTensor]:
        if backend == "portable" or not sides:
            made = [portable.quantize(jnp, x.mT if flip else x, format, block, scale) for flip in sides]
            # On a GPU, XLA would drop a cast to FP8 that is widened again.
            return [QTensor(jax.lax.optimization_barrier(q.data), q.scale, block) for q in made]
        like = jax.ShapeDtypeStruct
        results = [
            QTensor(like(shape, FORMATS[format].dtype_name), like(formats.grid_shape(shape, block), "float32"), block)
            for shape in (formats.transposed_shape(x.shape) if flip else x.shape for flip in sides)
        ]
        inputs = (x,) if scale is None else (x, scale)
        return native.call("quantize", results)(*inputs, tile=_tile(block), straight=straight, transposed=transposed)

    return _without_derivative(run, x, scale)


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _dequantize(backend: str, dtype: Any, q: QTensor) -> jax.Array:
    if backend == "portable":
        return portable.dequantize(jnp, q, dtype)
    return native.call("dequantize", jax.ShapeDtypeStruct(q.data.shape, dtype))(q.data, q.scale, tile=_tile(q.block))


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _matmul_nt(backend: str, dtype: Any, a: QTensor, b: QTensor) -> jax.Array:
    arrays, platform = native.varying_alike(a.data, a.scale, b.data, b.scale), native.platform()
    if backend == "portable":
        return portable.matmul_nt(jnp, a, b, dtype)
    if backend == "pallas":
        from fpmix_kernels.pallas.matmul import matmul_nt

        return matmul_nt(
            *arrays,
            blocks=(a.block, b.block),
            dtype=dtype,
            hopper=platform == "cuda",
            interpret=native.pallas_interpreter(),
        )
    workspace = library.matmul_workspace(
        platform, formats.described(a), formats.described(b), formats.FLOATS[formats.dtype_name(dtype)]
    )
    call = native.call("matmul_nt", jax.ShapeDtypeStruct((len(a.data), len(b.data)), dtype), workspace=workspace)
    return call(*arrays, a_tile=_tile(a.block), b_tile=_tile(b.block), fast_accumulation=False)
