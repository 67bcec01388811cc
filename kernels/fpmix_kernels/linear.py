"""The three FP8 products of a linear layer. Both frameworks run this, so both get the same bits."""

from typing import Any, NamedTuple, Protocol

from fpmix_kernels.backend import Work
from fpmix_kernels.formats import Block, QTensor, check_float


class Plan(NamedTuple):
    """What a recipe comes to. Tiles lie along the contraction of whichever product they serve."""

    block: Block
    weight_block: Block
    grad_format: str
    fp8_weight_grad: bool


class Kernels(Protocol):
    """One framework's operations, on one back end."""

    def quantize(self, x: Any, format: str, block: Block, straight: bool, transposed: bool) -> tuple[Any, Any]:
        """The `QTensor` of `x` and that of its transpose, or `None` for one that is not wanted."""

    def matmul_nt(self, a: QTensor, b: QTensor, dtype: Any) -> Any: ...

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
    """The data and scale of x, then of w. Those that are absent are `None`."""
    return [array for q in saved for array in ((q.data, q.scale) if isinstance(q, QTensor) else (q, None))]


def from_arrays(plan: Plan, x: Any, x_scale: Any, w: Any, w_scale: Any) -> Saved:
    return Saved(
        x if x_scale is None else QTensor(x, x_scale, plan.block),
        None if w is None else QTensor(w, w_scale, plan.weight_block),
    )


def products(plan: Plan, dtype: str) -> list[Work]:
    """The FP8 products of a layer whose input has this dtype: forward, then for each gradient."""
    blocks, grad = (plan.block, plan.weight_block), plan.grad_format
    works = [Work("matmul_nt", blocks, (format, "e4m3"), dtype) for format in ("e4m3", grad)]
    return [*works, *[Work("matmul_nt", (plan.block,) * 2, ("e4m3", grad))] * plan.fp8_weight_grad]


def check(x: Any, w: Any) -> None:
    check_float("x", x.dtype)
    check_float("w", w.dtype)
    if x.ndim < 1 or w.ndim != 2 or x.shape[-1] != w.shape[0]:
        raise ValueError(
            f"dot takes x[..., K] and w[K, N], not {tuple(x.shape)} and {tuple(w.shape)}. "
            "For a weight stored as [N, K], pass its transpose."
        )


def forward(
    kernels: Kernels, plan: Plan, x: Any, w: Any, flipped: bool, wanted: tuple[bool, bool], dtype: Any
) -> tuple[Any, Saved]:
    """`x[M, K] · w[K, N]`. If `flipped`, `w` is stored as [N, K]. `wanted` names the gradients to come."""
    wants_dx, wants_dw = wanted
    xq, x_saved = kernels.quantize(x, "e4m3", plan.block, True, wants_dw and plan.fp8_weight_grad)
    if wants_dw and not plan.fp8_weight_grad:
        x_saved = kernels.to_bf16(x).T
    if flipped:
        wq, w_saved = kernels.quantize(w, "e4m3", plan.weight_block, True, wants_dx)
    else:
        w_saved, wq = kernels.quantize(w, "e4m3", plan.weight_block, wants_dx, True)
    return kernels.matmul_nt(xq, wq, dtype), Saved(x_saved, w_saved)


def backward(kernels: Kernels, plan: Plan, saved: Saved, dy: Any, flipped: bool, dtypes: Any) -> tuple[Any, Any]:
    """The gradients of `x` and `w`, in their `dtypes`."""
    wants_dx, wants_dw = saved.w is not None, saved.x is not None
    dyq, dy_t = kernels.quantize(dy, plan.grad_format, plan.block, wants_dx, wants_dw and plan.fp8_weight_grad)
    dx = kernels.matmul_nt(dyq, saved.w, dtypes[0]) if wants_dx else None
    if not wants_dw:
        return dx, None
    multiply = kernels.matmul_nt
    if not plan.fp8_weight_grad:
        multiply, dy_t = kernels.bf16_matmul_nt, kernels.to_bf16(dy).T
    return dx, multiply(dy_t, saved.x, dtypes[1]) if flipped else multiply(saved.x, dy_t, dtypes[1])
