"""Scales a loss, and differentiates the scaled loss."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from fpmix import _trees
from fpmix._scaling.state import scaler_state
from fpmix._trees import PyTree, TreeT
from fpmix_kernels.backends.portable import scaling as portable

if TYPE_CHECKING:
    from flax.nnx import DiffState

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def scale_loss(loss: TreeT, opt_state: PyTree) -> TreeT:
    """`loss`, an array or a tree, times the scale in `opt_state`. Half precision becomes float32."""
    scale = jax.lax.stop_gradient(scaler_state(opt_state).loss_scale)

    def scaled(x: ArrayLike) -> jax.Array:
        x = jnp.asarray(x)
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            raise TypeError(f"the loss must be floating-point, not {x.dtype}.")
        return portable.scaled(jnp, x, scale)

    return jax.tree.map(scaled, loss)


def value_and_grad(
    fun: Callable[_Arguments, _Result],
    opt_state: PyTree,
    argnums: "int | DiffState | Sequence[int | DiffState]" = 0,
    has_aux: bool = False,
    allow_int: bool = False,
) -> Callable[_Arguments, tuple[_Result, Any]]:
    """Like `jax.value_and_grad`, but gives the true loss and the gradients of the scaled loss.

    The scaler in `opt_state` unscales them. If an argument holds an NNX object, this is
    `nnx.value_and_grad` instead, and `argnums` may hold `nnx.DiffState`.
    """
    scaler = scaler_state(opt_state)

    def scaled(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> tuple[jax.Array, _Result]:
        result = fun(*args, **kwargs)
        return scale_loss(_loss_in(result, has_aux), scaler).reshape(()), result

    @functools.wraps(fun, updated=())
    def differentiated(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> tuple[_Result, Any]:
        options: dict[str, Any] = {"argnums": argnums, "has_aux": True, "allow_int": allow_int}
        if _trees.has_nnx_nodes((args, kwargs)):
            from flax import nnx

            # NNX tracks only positional arguments, so the keywords travel as one more.
            grads, result = nnx.grad(lambda *a: scaled(*a[:-1], **a[-1]), **options)(*args, kwargs)
        else:
            grads, result = jax.grad(scaled, **options)(*args, **kwargs)
        return result, grads

    return differentiated


def _loss_in(result: object, has_aux: bool) -> jax.Array:
    if has_aux:
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError("with has_aux=True, the function must return a pair: (loss, aux).")
        result = result[0]
    if not (hasattr(result, "dtype") or isinstance(result, int | float)):
        raise TypeError(f"the loss is a {type(result).__name__}. To return more with it, pass has_aux=True.")
    loss = jnp.asarray(result)
    if loss.size != 1:
        raise TypeError(f"the loss must be a scalar, not of shape {loss.shape}. Take its mean or sum.")
    return loss
