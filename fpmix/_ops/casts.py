"""The casts to and from FP8, as operations."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.layout import Layout, with_layout_constraint

from fpmix._backends import ffi
from fpmix._backends.native import Target
from fpmix._ops.primitive import Batch, Function, Operation, mapped
from fpmix_kernels import formats
from fpmix_kernels.backends.portable import fp8 as portable
from fpmix_kernels.backends.selection import Request, Work
from fpmix_kernels.formats import Block, QTensor


def tile_attribute(block: Block) -> np.ndarray:
    return np.array(formats.as_tile(block), np.int64)


def as_stored(x: jax.Array) -> jax.Array:
    """`x` as float32. XLA would drop the rounding of a half-precision value that is widened again, but keeps this."""
    info, wide = jnp.finfo(x.dtype), x.astype(jnp.float32)
    if x.dtype == jnp.bfloat16:
        return jax.lax.reduce_precision(wide, info.nexp, info.nmant)
    # `reduce_precision` would flush float16's subnormals.
    return wide if x.dtype == jnp.float32 else jax.lax.optimization_barrier(x).astype(jnp.float32)


@jax.custom_batching.custom_vmap
def _in_rows(x: jax.Array) -> jax.Array:
    """Left alone, XLA gets transposed codes by transposing, in float32, each array that they are made of."""
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))


_in_rows.def_vmap(lambda size, is_batched, x: (_in_rows(x), is_batched[0]))


def _upper_bits(x: jax.Array) -> jax.Array:
    """The bits of a bfloat16 that has the same FP8 codes and scales as `x`."""
    return x.view(jnp.int16) if x.dtype == jnp.bfloat16 else portable.rounded_to_odd(jnp, as_stored(x))


def _as_results(sides: tuple[Any, Any]) -> list[Any]:
    # On a GPU, XLA would drop a cast to FP8 that is widened again.
    return [array for q in sides if q is not None for array in (jax.lax.optimization_barrier(q.data), q.scale)]


@dataclasses.dataclass(frozen=True)
class Quantize(Operation):
    """Takes an array and perhaps its scales. Returns codes and scales: straight, transposed, or both in turn."""

    request: Request
    format: str
    block: Block
    straight: bool
    transposed: bool
    feeds_a_product: bool

    def portable(self, x: Any, scale: Any = None) -> list[Any]:
        return _as_results(portable.quantize_sides(jnp, as_stored(x), self.format, self.block, scale, *self._sides))

    def for_fusion(self, x: Any) -> list[Any]:
        """The same bits, in the form that lets XLA move the fewest bytes on a GPU.

        Both the scales and the codes read `x`. If XLA finds it too costly to compute twice, it keeps 16 bits of it.
        """
        x = (_upper_bits(_in_rows(x)).astype(jnp.int32) << 16).view(jnp.float32)
        return _as_results(portable.quantize_sides(jnp, x, self.format, self.block, None, *self._sides, _in_rows))

    @property
    def _sides(self) -> tuple[bool, bool]:
        return self.straight, self.transposed

    def outline(self, x: Any, *_: Any) -> list[Any]:
        if jax.typeof(x).sharding.mesh.explicit_axes:  # Only the real thing says how the scales are sharded.
            return self.portable(x)
        sides = [side for side, wanted in ((False, self.straight), (True, self.transposed)) if wanted]
        codes = [(x.mT if flip else x).astype(formats.FORMATS[self.format].dtype_name) for flip in sides]
        return [y for data in codes for y in (data, jnp.zeros(formats.grid_shape(data.shape, self.block), "float32"))]

    def compiled_for(self, target: Target, batch: Batch) -> Function:
        def native(x: Any, *scale: Any) -> list[Any]:
            call = ffi.call(target.platform, "quantize", jax.eval_shape(self.outline, x))
            return call(x, *scale, tile=tile_attribute(self.block), straight=self.straight, transposed=self.transposed)

        def is_native() -> bool:
            return target.choose(self.request, Work("quantize")).name == "native"

        if not (self.feeds_a_product and self.request.name is None and target.platform == "cuda"):
            return mapped(native if is_native() else self.portable, batch)
        # A native cast needs its input in memory, while XLA fuses its own into whatever makes that input.
        # With tiles the native one still wins, since it reads that input once, and XLA up to three times.
        if formats.has_scales_along_rows(self.block) and not batch and is_native():
            return lambda x: native(_upper_bits(x).view(jnp.bfloat16))
        return mapped(self.portable if target.is_exported else self.for_fusion, batch)

    def reduced_to(self, used: list[bool]) -> tuple[Operation, list[bool]]:
        if not (self.straight and self.transposed):
            return super().reduced_to(used)
        straight, transposed = any(used[:2]), any(used[2:])
        reduced = dataclasses.replace(self, straight=straight, transposed=transposed)
        return reduced, [straight, straight, transposed, transposed]


@dataclasses.dataclass(frozen=True)
class Dequantize(Operation):
    """Takes codes and scales."""

    request: Request
    block: Block
    dtype: Any

    def portable(self, data: Any, scale: Any) -> list[Any]:
        return [portable.dequantize(jnp, QTensor(data, scale, self.block), self.dtype)]

    def outline(self, data: Any, scale: Any) -> list[Any]:
        return [data.astype(self.dtype)]

    def compiled_for(self, target: Target, batch: Batch) -> Function:
        def native(data: Any, scale: Any) -> list[Any]:
            call = ffi.call(target.platform, "dequantize", [jax.ShapeDtypeStruct(data.shape, self.dtype)])
            return call(data, scale, tile=tile_attribute(self.block))

        is_native = target.choose(self.request, Work("quantize")).name == "native"
        return mapped(native if is_native else self.portable, batch)
