"""The three FP8 products of a linear layer. Both frameworks run this, so both get the same bits."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from fpmix_kernels.backends.selection import Work
from fpmix_kernels.formats import Block, QTensor, blas_scale_of, check_float, operand


class Spec(NamedTuple):
    """What a recipe comes to. Tiles lie along the contraction of whichever product they serve."""

    block: Block
    weight_block: Block
    grad_format: str
    fp8_weight_grad: bool
    fast_accumulation: bool


class Kernels(Protocol):
    """One framework's operations, on one back end."""

    def quantize(self, x: Any, format: str, block: Block, straight: bool, transposed: bool) -> tuple[Any, Any]:
        """The `QTensor` of `x` and that of its transpose, or `None` for one that is not wanted."""

    def matmul_nt(self, a: QTensor, b: QTensor, dtype: Any, fast_accumulation: bool = False) -> Any: ...

    def input_gradient(self, dy: QTensor, w: QTensor, dtype: Any) -> Any:
        """`matmul_nt`, for a framework that shards this product in its own way."""

    def to_bf16(self, x: Any) -> Any: ...

    def bf16_matmul_nt(self, a: Any, b: Any, dtype: Any) -> Any:
        """Sums in float32."""


class Saved(NamedTuple):
    """What backward needs; `None` if the gradient that needs it is not wanted."""

    x: Any
    """[K, M], for the weight's gradient."""
    w: Any
    """[K, N], for the input's."""


def as_arrays(saved: Saved) -> list[Any]:
    """The codes and both kinds of scales of x, then of w. Those that are absent are `None`."""
    return [
        array
        for q in saved
        for array in ((q.data, q.scale, blas_scale_of(q)) if isinstance(q, QTensor) else (q, None, None))
    ]


def from_arrays(spec: Spec, *arrays: Any) -> Saved:
    x, x_scale, x_blas_scale, w, w_scale, w_blas_scale = arrays
    return Saved(
        x if x_scale is None else operand(x, x_scale, spec.block, x_blas_scale),
        None if w is None else operand(w, w_scale, spec.weight_block, w_blas_scale),
    )


def products(spec: Spec, dtype: str) -> list[Work]:
    """The FP8 products of a layer whose input has this dtype: forward, then for each gradient."""
    blocks = spec.block, spec.weight_block
    works = [
        Work("matmul_nt", blocks, ("e4m3", "e4m3"), dtype, spec.fast_accumulation),
        Work("matmul_nt", blocks, (spec.grad_format, "e4m3"), dtype),
    ]
    if spec.fp8_weight_grad:
        works.append(Work("matmul_nt", (spec.block, spec.block), ("e4m3", spec.grad_format)))
    return works


def check(x: Any, w: Any) -> None:
    check_float("x", x.dtype)
    check_float("w", w.dtype)
    if x.ndim < 1 or w.ndim != 2 or x.shape[-1] != w.shape[0]:
        raise ValueError(
            f"dot takes x[..., K] and w[K, N], not {tuple(x.shape)} and {tuple(w.shape)}. "
            "For a weight stored as [N, K], pass its transpose."
        )


def cast_input(kernels: Kernels, spec: Spec, x: Any, wants_dw: bool) -> tuple[QTensor, Any]:
    """`x[M, K]` as forward takes it, and as the weight's gradient does. Products with one input can share both."""
    xq, x_saved = kernels.quantize(x, "e4m3", spec.block, True, wants_dw and spec.fp8_weight_grad)
    if wants_dw and not spec.fp8_weight_grad:
        x_saved = kernels.to_bf16(x).T
    return xq, x_saved


def forward(
    kernels: Kernels, spec: Spec, cast: tuple[QTensor, Any], w: Any, flipped: bool, wants_dx: bool, dtype: Any
) -> tuple[Any, Saved]:
    """`x[M, K] · w[K, N]`, where `cast` is `cast_input(x)`. If `flipped`, `w` is stored as [N, K]."""
    xq, x_saved = cast
    if flipped:
        wq, w_saved = kernels.quantize(w, "e4m3", spec.weight_block, True, wants_dx)
    else:
        w_saved, wq = kernels.quantize(w, "e4m3", spec.weight_block, wants_dx, True)
    # Never in backward, whose sums run over all the tokens.
    return kernels.matmul_nt(xq, wq, dtype, spec.fast_accumulation), Saved(x_saved, w_saved)


def backward(kernels: Kernels, spec: Spec, saved: Saved, dy: Any, flipped: bool, dtypes: Any) -> tuple[Any, Any]:
    """The gradients of `x` and `w`, in their `dtypes`."""
    wants_dx, wants_dw = saved.w is not None, saved.x is not None
    dyq, dy_t = kernels.quantize(dy, spec.grad_format, spec.block, wants_dx, wants_dw and spec.fp8_weight_grad)
    dx = kernels.input_gradient(dyq, saved.w, dtypes[0]) if wants_dx else None
    if not wants_dw:
        return dx, None
    multiply: Callable[[Any, Any, Any], Any] = kernels.matmul_nt
    if not spec.fp8_weight_grad:
        multiply, dy_t = kernels.bf16_matmul_nt, kernels.to_bf16(dy).T
    return dx, multiply(dy_t, saved.x, dtypes[1]) if flipped else multiply(saved.x, dy_t, dtypes[1])
