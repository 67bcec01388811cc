"""Scales a loss, and differentiates the scaled loss."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from fpmix import _trees
from fpmix._scaling.state import scaler_state
from fpmix_kernels.backends.portable import scaling as portable


def scale_loss(loss: Any, opt_state: Any) -> Any:
    """`loss`, an array or a tree, times the scale in `opt_state`. Half precision becomes float32."""
    scale = jax.lax.stop_gradient(scaler_state(opt_state).loss_scale)

    def scaled(x: Any) -> jax.Array:
        x = jnp.asarray(x)
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            raise TypeError(f"the loss must be floating-point, not {x.dtype}.")
        return portable.scaled(jnp, x, scale)

    return jax.tree.map(scaled, loss)


def value_and_grad(
    fun: Callable[..., Any], opt_state: Any, argnums: Any = 0, has_aux: bool = False, allow_int: bool = False
) -> Callable[..., Any]:
    """Like `jax.value_and_grad`, but gives the true loss and the gradients of the scaled loss.

    The scaler in `opt_state` unscales them. If an argument holds an NNX object, this is
    `nnx.value_and_grad` instead, and `argnums` may hold `nnx.DiffState`.
    """
    scaler = scaler_state(opt_state)

    def scaled(*args: Any, **kwargs: Any) -> tuple[jax.Array, Any]:
        result = fun(*args, **kwargs)
        if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError("with has_aux=True, the function must return a pair: (loss, aux).")
        loss = result[0] if has_aux else result
        if not (hasattr(loss, "dtype") or isinstance(loss, int | float)):
            raise TypeError(f"the loss is a {type(loss).__name__}. To return more with it, pass has_aux=True.")
        if jnp.size(loss) != 1:
            raise TypeError(f"the loss must be a scalar, not of shape {jnp.shape(loss)}. Take its mean or sum.")
        return scale_loss(loss, scaler).reshape(()), result

    @functools.wraps(fun, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        options: dict[str, Any] = {"argnums": argnums, "has_aux": True, "allow_int": allow_int}
        if _trees.has_nnx_nodes((args, kwargs)):
            from flax import nnx

            # NNX tracks only positional arguments, so the keywords travel as one more.
            grads, result = nnx.grad(lambda *a: scaled(*a[:-1], **a[-1]), **options)(*args, kwargs)
        else:
            grads, result = jax.grad(scaled, **options)(*args, **kwargs)
        return result, grads

    return differentiated
