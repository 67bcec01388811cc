"""The differentiable FP8 product, for torch."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from fpmix_core.policy.recipe import Recipe, as_recipe, spec_of
from fpmix_kernels import contraction, linear
from fpmix_torch._backends import namespace as xp
from fpmix_torch._compat.transforms import is_exporting, may_require_grad
from fpmix_torch._ops.fp8 import Kernels, check_tensors


def dot(x: Tensor, w: Tensor, recipe: Recipe | str, *, backend: str | None = None) -> Tensor:
    """`x[..., K] · w[K, N]` in `x`'s dtype. The product and both its gradients follow the FP8 recipe."""
    return dot_in(x, w, as_recipe(recipe), None, backend)


def dot_in(x: Tensor, w: Tensor, recipe: Recipe, dtype: torch.dtype | None, backend: str | None = None) -> Tensor:
    """`dot` with a choice of result type. A policy sees it as one operation, and leaves it."""
    if not torch.compiler.is_compiling() and has_torch_function((x, w)):
        return handle_torch_function(dot_in, (x, w), x, w, recipe, dtype, backend)
    check_tensors(x=x, w=w)
    linear.check(x, w)
    return contract(x, w, (((x.ndim - 1,), (0,)), ((), ())), 1, recipe, dtype or x.dtype, backend)


def contract(
    lhs: Tensor,
    rhs: Tensor,
    dimensions: contraction.Dimensions,
    weight: int,
    recipe: Recipe,
    dtype: torch.dtype,
    backend: str | None = None,
) -> Tensor:
    """JAX's `dot_general` in FP8, where operand number `weight` is the weight."""
    kernels, spec = Kernels(backend, in_a_layer=True), spec_of(recipe)

    def multiply(x: Tensor, w: Tensor, flipped: bool) -> Tensor:
        if x.ndim == 3:
            if not len(x):
                return (x @ (w.mT if flipped else w)).to(dtype)
            return torch.stack([multiply(a, b, flipped) for a, b in zip(x.unbind(), w.unbind(), strict=True)])
        if w.stride(0) < w.stride(1):
            # So that the gradient has the weight's layout.
            w, flipped = w.T, not flipped
        if is_exporting():
            cast = linear.cast_input(kernels, spec, x.detach(), wants_dw=False)
            y, _ = linear.forward(kernels, spec, cast, w.detach(), flipped, False, dtype)
            return _without_gradients(y, x, w)
        return _Product.apply(x, w, kernels, spec, flipped, (_wants_grad(x), _wants_grad(w)), dtype)[0]

    return contraction.contract(xp, multiply, lhs, rhs, dimensions, weight)


def _wants_grad(x: Tensor) -> bool:
    return torch.is_grad_enabled() and may_require_grad(x)


class _Product(torch.autograd.Function):
    """Returns the product, an anchor for `_FirstOrderOnly`, and the arrays that backward needs."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        x: Tensor,
        w: Tensor,
        kernels: Kernels,
        spec: linear.Spec,
        flipped: bool,
        wanted: tuple[bool, bool],
        dtype: torch.dtype,
    ) -> tuple[Tensor | None, ...]:
        wants_dx, wants_dw = wanted
        cast = linear.cast_input(kernels, spec, x, wants_dw)
        y, saved = linear.forward(kernels, spec, cast, w, flipped, wants_dx, dtype)
        if torch.compiler.is_compiling():
            # torch 2.11 silently gives zero gradients if an earlier step here made this very tensor,
            # as it did when `.to(dtype)` had nothing to do, or an operation worked in place.
            y = y.clone()
        return y, y.new_zeros(()), *linear.as_arrays(saved)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        x, w, ctx.kernels, ctx.spec, ctx.flipped, _, _ = inputs
        ctx.dtypes = x.dtype, w.dtype
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[x for x in output[2:] if x is not None])
        ctx.save_for_backward(*output[1:])

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
        if dy is None:
            return (None,) * 7
        anchor, *arrays = ctx.saved_tensors
        saved = linear.from_arrays(ctx.spec, arrays)
        with torch.no_grad():
            dx, dw = linear.backward(ctx.kernels, ctx.spec, saved, dy, ctx.flipped, *ctx.dtypes)
        if torch.is_grad_enabled():
            dx, dw = [None if grad is None else _FirstOrderOnly.apply(grad, anchor, dy) for grad in (dx, dw)]
        return dx, dw, None, None, None, None, None


@torch.library.custom_op("fpmix::without_gradients", mutates_args=())
def _without_gradients(y: Tensor, x: Tensor, w: Tensor) -> Tensor:
    """torch.export drops `_Product`'s backward. This makes training the result fail, instead of lose gradients."""
    return y.clone()


def _refuse_backward(*_: object) -> NoReturn:
    raise RuntimeError("an exported FP8 product has no gradients. Train the wrapped model itself.")


_without_gradients.register_fake(lambda y, x, w: torch.empty_like(y))
_without_gradients.register_autograd(_refuse_backward)


class _FirstOrderOnly(torch.autograd.Function):
    """Ties a gradient to what it was computed from, so that differentiating it fails instead of giving zero."""

    generate_vmap_rule = True

    @staticmethod
    def forward(grad: Tensor, anchor: Tensor, dy: Tensor) -> Tensor:
        return grad.clone()

    @staticmethod
    def setup_context(ctx: object, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: object, *_: object) -> NoReturn:
        raise RuntimeError(
            "an FP8 product has only a first derivative. For a gradient penalty, give its layers a rule for bf16."
        )
