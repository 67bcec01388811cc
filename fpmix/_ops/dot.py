"""The differentiable FP8 product, for JAX."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fpmix._ops import native
from fpmix._ops.fp8 import SCOPE, Kernels
from fpmix.config.recipe import Recipe, as_recipe, plan_of
from fpmix_kernels import contraction, formats, linear


def dot(x: Any, w: Any, recipe: Recipe | str, *, backend: str | None = None) -> jax.Array:
    """`x[..., K] · w[K, N]` in `x`'s dtype. The product and both its gradients follow the FP8 recipe."""
    x, w = jnp.asarray(x), jnp.asarray(w)
    linear.check(x, w)
    return contract(x, w, (((x.ndim - 1,), (0,)), ((), ())), 1, as_recipe(recipe), x.dtype, backend)


def dot_general(recipe: Recipe | str) -> Callable[..., jax.Array]:
    """An FP8 `jax.lax.dot_general` whose right operand is the weight, for Flax's `dot_general=` hook."""
    return DotGeneral(as_recipe(recipe))


@dataclasses.dataclass(frozen=True)
class DotGeneral:
    recipe: Recipe

    def __call__(
        self,
        lhs: Any,
        rhs: Any,
        dimension_numbers: Any,
        precision: Any = None,
        preferred_element_type: Any = None,
        *,
        out_sharding: Any = None,
    ) -> jax.Array:
        if precision is not None:
            raise ValueError(f"precision={precision!r} cannot go with an FP8 recipe. Leave out one of the two.")
        lhs, rhs = jnp.asarray(lhs), jnp.asarray(rhs)
        dtype = jnp.result_type(lhs, rhs) if preferred_element_type is None else jnp.dtype(preferred_element_type)
        for name, given in (("lhs", lhs.dtype), ("rhs", rhs.dtype), ("preferred_element_type", dtype)):
            formats.check_float(name, given)
        plain = functools.partial(jax.lax.dot_general, dimension_numbers=dimension_numbers, out_sharding=out_sharding)
        sharding = jax.eval_shape(plain, lhs, rhs).sharding
        return contract(lhs, rhs, dimension_numbers, 1, self.recipe, dtype, sharding=sharding)


def contract(
    lhs: Any,
    rhs: Any,
    dimensions: Any,
    weight: int,
    recipe: Recipe,
    dtype: Any,
    backend: str | None = None,
    sharding: Any = None,
) -> jax.Array:
    """`dot_general` in FP8, where operand number `weight` is the weight. `sharding` is the result's."""
    kernels, plan = Kernels(backend, only_products=True), plan_of(recipe)

    def multiply(x: Any, w: Any, flipped: bool) -> jax.Array:
        product = functools.partial(_jitted_product, _Static(kernels, plan, flipped, dtype, (x.dtype, w.dtype)))
        with jax.named_scope(SCOPE):
            return (product if x.ndim == 2 else jax.vmap(product))(x, w)

    def run(lhs: Any, rhs: Any) -> jax.Array:
        return contraction.contract(jnp, multiply, lhs, rhs, dimensions, weight)

    # Made to vary here, a replicated weight has its gradient summed over the devices, as usual.
    operands = native.varying_alike(lhs, rhs)
    if not jax.sharding.get_abstract_mesh().explicit_axes:
        return run(*operands)
    # The products of backward sum over sharded axes, which explicit sharding leaves to the caller.
    if sharding is None:
        plain = functools.partial(jax.lax.dot_general, dimension_numbers=dimensions, preferred_element_type=dtype)
        sharding = jax.eval_shape(plain, lhs, rhs).sharding
    return jax.sharding.auto_axes(run, out_sharding=sharding)(*operands)


@dataclasses.dataclass(frozen=True)
class _Static:
    kernels: Kernels
    plan: linear.Plan
    flipped: bool
    dtype: Any
    operand_dtypes: Any

    def forward(self, x: Any, w: Any, wanted: tuple[bool, bool]) -> tuple[jax.Array, linear.Saved]:
        return linear.forward(self.kernels, self.plan, x, w, self.flipped, wanted, self.dtype)

    def forward_for_backward(self, x: Any, w: Any) -> tuple[jax.Array, list[Any]]:
        """Always keeps four arrays, of which a vector of nothing stands for one that is not needed.

        Where one trace is differentiated for different operands, JAX remembers only the last structure.
        """
        y, saved = self.forward(x.value, w.value, (x.perturbed, w.perturbed))
        return y, [jnp.zeros(0) if array is None else array for array in linear.as_arrays(saved)]

    def backward(self, arrays: list[Any], dy: Any) -> tuple[Any, Any]:
        if isinstance(dy, jax.custom_derivatives.SymbolicZero):
            return None, None
        saved = linear.from_arrays(self.plan, *(None if x.ndim == 1 else x for x in arrays))
        return linear.backward(self.kernels, self.plan, saved, dy, self.flipped, self.operand_dtypes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(static: _Static, x: Any, w: Any) -> jax.Array:
    return static.forward(x, w, (False, False))[0]


_product.defvjp(_Static.forward_for_backward, _Static.backward, symbolic_zeros=True)

# Outside jit, shard_map cannot run a custom_vjp that takes symbolic zeros.
_jitted_product = jax.jit(_product, static_argnums=0)
