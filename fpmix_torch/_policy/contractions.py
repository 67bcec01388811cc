"""Reads torch's product functions as a contraction of two factors, so that they can run in FP8."""

import string
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Labels for axes that the call itself does not name.
_AXES = string.digits + "#$%&*+/:;<=?@"


class Contraction(NamedTuple):
    """`alpha * einsum(lhs_axes, rhs_axes -> axes) + beta * addend`."""

    lhs_axes: str
    rhs_axes: str
    axes: str
    addend: Tensor | None = None
    alpha: Any = 1
    beta: Any = 1

    @property
    def sums(self) -> bool:
        return any(label not in self.axes for label in self.lhs_axes)


def read(name: str, factors: list[Tensor], args: Any, kwargs: Any) -> Contraction | None:
    """The call as a contraction, or `None` if it is no plain one. torch reports a call that is wrong."""
    dense = [x for x in factors if x.ndim and x.layout == torch.strided and not x.is_nested]
    if not len(factors) == len(dense) == 2 or kwargs.get("out") is not None or "out_dtype" in kwargs:
        return None
    left, right = (x.ndim for x in factors)
    found = None
    if name in ("matmul", "mm", "bmm", "mv", "dot"):
        found = Contraction(*_matmul(left, right)) if len(args) <= 2 else None
    elif name in ("addmm", "baddbmm", "addmv", "addbmm") and len(args) <= 3:
        lhs, rhs, axes = _matmul(left, right)
        addend = args[0] if args else kwargs.get("input")
        axes = axes[-2:] if name == "addbmm" else axes
        found = Contraction(lhs, rhs, axes, addend, kwargs.get("alpha", 1), kwargs.get("beta", 1))
    elif name in ("linear", "inner"):
        rows, columns = _AXES[: left - 1], string.ascii_uppercase[: right - 1]
        found = Contraction(rows + "k", columns + "k", rows + columns, args[2] if len(args) > 2 else kwargs.get("bias"))
    elif name == "tensordot":
        found = _tensordot(left, right, args[2] if len(args) > 2 else kwargs.get("dims", 2))
    elif name == "einsum" and isinstance(args[0], str):
        found = _einsum(args[0].replace(" ", ""), left, right)
    return found if found is not None and _is_plain(found, *factors) else None


def run(
    contraction: Contraction, lhs: Tensor, rhs: Tensor, contract: Callable[[Tensor, Tensor, Any], Tensor]
) -> Tensor:
    """`contract(lhs, rhs, dimensions)` does the product itself, as JAX's `dot_general` would."""
    left, right, axes = contraction.lhs_axes, contraction.rhs_axes, contraction.axes
    # An axis that broadcasts belongs to the other factor alone.
    for label in [label for label in left if label in right]:
        sizes = lhs.shape[left.index(label)], rhs.shape[right.index(label)]
        if sizes[0] == 1 != sizes[1]:
            lhs, left = lhs.squeeze(left.index(label)), left.replace(label, "")
        elif sizes[1] == 1 != sizes[0]:
            rhs, right = rhs.squeeze(right.index(label)), right.replace(label, "")
    summed = [label for label in left if label in right and label not in axes]
    batch = [label for label in left if label in right and label in axes]
    dimensions = [([left.index(x) for x in group], [right.index(x) for x in group]) for group in (summed, batch)]
    made = batch + [label for label in left + right if label not in summed + batch]

    y = contract(lhs, rhs, dimensions).permute([made.index(label) for label in axes]).contiguous()
    y = y if contraction.alpha == 1 else y * contraction.alpha
    if contraction.addend is None or contraction.beta == 0:
        return y
    return y.add(contraction.addend.to(y.dtype).expand(y.shape), alpha=contraction.beta)


def _matmul(left: int, right: int) -> tuple[str, str, str]:
    batch = _AXES[: max(left, right, 2) - 2]
    lhs, rhs = (batch + "mk")[-left:], (batch + "kn")[-right:] if right > 1 else "k"
    return lhs, rhs, batch + "m" * (left > 1) + "n" * (right > 1)


def _tensordot(left: int, right: int, dims: Any) -> Contraction | None:
    if isinstance(dims, int):
        dims = range(left - dims, left), range(dims)
    if isinstance(dims, Tensor) or len(dims) != 2 or len(dims[0]) != len(dims[1]):
        return None
    lhs, rhs = _AXES[:left], list(string.ascii_letters[:right])
    for i, j in zip(*dims, strict=True):
        rhs[j] = lhs[i]
    labels = lhs + "".join(rhs)
    return Contraction(lhs, "".join(rhs), "".join([x for x in labels if labels.count(x) == 1]))


def _einsum(equation: str, left: int, right: int) -> Contraction | None:
    inputs, arrow, axes = equation.partition("->")
    if inputs.count(",") != 1:
        return None
    terms = inputs.split(",")
    unnamed = [
        max(ndim - len(term) + 3, 0) if "..." in term else 0 for term, ndim in zip(terms, (left, right), strict=True)
    ]
    dots = _AXES[: max(unnamed)]
    lhs, rhs = (term.replace("...", dots[len(dots) - count :]) for term, count in zip(terms, unnamed, strict=True))
    if not arrow:
        axes = "..." + "".join(sorted([x for x in inputs if x.isalpha() and inputs.count(x) == 1]))
    return Contraction(lhs, rhs, axes.replace("...", dots))


def _is_plain(contraction: Contraction, lhs: Tensor, rhs: Tensor) -> bool:
    """No diagonal, no sum over one factor alone, and sizes that match."""
    left, right, axes = contraction[:3]
    if (len(left), len(right)) != (lhs.ndim, rhs.ndim) or any(len(set(x)) < len(x) for x in (left, right, axes)):
        return False
    for label in left + right + axes:
        sizes = [x.shape[labels.index(label)] for x, labels in ((lhs, left), (rhs, right)) if label in labels]
        matches = len(sizes) == 2 and sizes[0] == sizes[1]
        if not (matches or (label in axes and (len(sizes) == 1 or 1 in sizes))):
            return False
    return True
