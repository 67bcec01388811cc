"""Reads torch's product functions as a contraction of two factors, so that they can run in FP8."""

import string
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fpmix_torch._policy.functions import Args, Kwargs

# Labels for axes that the call itself does not name.
_AXES = string.digits + "#$%&*+/:;<=?@"

_MATMULS = ("matmul", "mm", "bmm", "mv", "dot", "vdot", "multi_dot")
_MATMULS_WITH_ADDEND = ("addmm", "baddbmm", "addmv", "addbmm")

# As `jax.lax.dot_general` takes them: each factor's summed axes, then each one's batch axes.
Dimensions = tuple[tuple[Sequence[int], Sequence[int]], tuple[Sequence[int], Sequence[int]]]


class Contraction(NamedTuple):
    """`alpha * einsum(lhs_axes, rhs_axes -> axes) + beta * addend`."""

    lhs_axes: str
    rhs_axes: str
    axes: str
    addend: Tensor | None = None
    alpha: float = 1
    beta: float = 1


def is_ordinary(name: str, factors: list[Tensor], args: Args, kwargs: Kwargs) -> bool:
    """Whether the call has two dense factors, and does not name its result's type."""
    if len(factors) != 2 or kwargs.get("out_dtype") is not None:
        return False
    for x in factors:
        if x.layout is not torch.strided or x.is_nested or not 0 < x.ndim <= len(_AXES):
            return False
    if name in _MATMULS:
        return len(args) <= 2
    return len(args) <= 3 or name not in _MATMULS_WITH_ADDEND


def read(name: str, factors: list[Tensor], args: Args, kwargs: Kwargs) -> Contraction | None:
    """An ordinary call as a contraction, or `None` if it is no plain one. torch reports a call that is wrong."""
    left, right = (x.ndim for x in factors)
    found = None
    if name in _MATMULS:
        found = Contraction(*_matmul(left, right))
    elif name in _MATMULS_WITH_ADDEND:
        lhs, rhs, axes = _matmul(left, right)
        addend = args[0] if args else kwargs.get("input")
        axes = axes[-2:] if name == "addbmm" else axes
        found = Contraction(lhs, rhs, axes, addend, kwargs.get("alpha", 1), kwargs.get("beta", 1))
    elif name in ("linear", "inner"):
        rows, columns = _AXES[: left - 1], string.ascii_uppercase[: right - 1]
        found = Contraction(rows + "k", columns + "k", rows + columns, args[2] if len(args) > 2 else kwargs.get("bias"))
    elif name in LABELLED and (labels := labels_of(name, factors, args, kwargs)):
        return as_contraction(labels, factors)
    return found if found is not None and _is_plain(found, *factors) else None


# The functions whose arguments say which axes are summed.
LABELLED = ("einsum", "tensordot", "vecdot")


class Labels(NamedTuple):
    """A call as an einsum: a letter for each axis of each factor, and of the result."""

    factors: list[str]
    result: str


def labels_of(name: str, factors: list[Tensor], args: Args, kwargs: Kwargs) -> Labels | None:
    """Of a call of a `LABELLED` function. `None` if they cannot be read."""
    ranks = [x.ndim for x in factors]
    if name == "einsum":
        labels = _einsum(args[0].replace(" ", ""), ranks) if isinstance(args[0], str) else None
    elif name == "tensordot":
        labels = _tensordot(ranks[0], ranks[1], args[2] if len(args) > 2 else kwargs.get("dims", 2))
    else:
        labels = _vecdot(ranks, kwargs.get("dim", -1))
    return labels if labels is not None and [len(axes) for axes in labels.factors] == ranks else None


def as_contraction(labels: Labels, factors: list[Tensor]) -> Contraction | None:
    """Of two factors. `None` if it is no plain one."""
    contraction = Contraction(labels.factors[0], labels.factors[1], labels.result)
    return contraction if _is_plain(contraction, *factors) else None


def run(
    contraction: Contraction, lhs: Tensor, rhs: Tensor, contract: Callable[[Tensor, Tensor, Dimensions], Tensor]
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
    summed_axes = [left.index(label) for label in summed], [right.index(label) for label in summed]
    batch_axes = [left.index(label) for label in batch], [right.index(label) for label in batch]
    made = batch + [label for label in left + right if label not in summed + batch]

    y = contract(lhs, rhs, (summed_axes, batch_axes)).permute([made.index(label) for label in axes]).contiguous()
    y = y if contraction.alpha == 1 else y * contraction.alpha
    if contraction.addend is None or contraction.beta == 0:
        return y
    return y.add(contraction.addend.to(y.dtype).expand(y.shape), alpha=contraction.beta)


def _matmul(left: int, right: int) -> tuple[str, str, str]:
    """A vector has only the summed axis, k."""
    batch = _AXES[: max(left, right, 2) - 2]
    lhs = (batch + "mk")[-left:]
    rhs = (batch + "kn")[-right:] if right > 1 else "k"
    rows = "m" if left > 1 else ""
    columns = "n" if right > 1 else ""
    return lhs, rhs, batch + rows + columns


def _tensordot(left: int, right: int, dims: int | Tensor | Sequence[Sequence[int]]) -> Labels | None:
    if isinstance(dims, int):
        dims = range(left - dims, left), range(dims)
    if isinstance(dims, Tensor) or len(dims) != 2 or len(dims[0]) != len(dims[1]):
        return None
    lhs, rhs = _AXES[:left], list(string.ascii_letters[:right])
    for i, j in zip(*dims, strict=True):
        if not (-len(lhs) <= i < len(lhs) and -len(rhs) <= j < len(rhs)):
            return None
        rhs[j] = lhs[i]
    labels = lhs + "".join(rhs)
    return Labels([lhs, "".join(rhs)], "".join([x for x in labels if labels.count(x) == 1]))


def _vecdot(ranks: list[int], dim: int) -> Labels | None:
    axes = _AXES[: max(ranks)]
    if not -len(axes) <= dim < len(axes):
        return None
    return Labels([axes[len(axes) - rank :] for rank in ranks], axes.replace(axes[dim], ""))


def _einsum(equation: str, ranks: list[int]) -> Labels | None:
    inputs, arrow, result = equation.partition("->")
    terms = inputs.split(",")
    if len(terms) != len(ranks):
        return None
    if not arrow:
        result = "..." + "".join(sorted([x for x in inputs if x.isalpha() and inputs.count(x) == 1]))
    # How many axes each term's "..." stands for. They are aligned at the right, as in broadcasting.
    unnamed = [max(rank - len(term.replace("...", "")), 0) for term, rank in zip(terms, ranks, strict=True)]
    dots = _AXES[: max(unnamed)]
    factors = [term.replace("...", dots[len(dots) - count :]) for term, count in zip(terms, unnamed, strict=True)]
    return Labels(factors, result.replace("...", dots))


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
