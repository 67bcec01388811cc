"""Memory layouts: which tensors a kernel may walk as flat buffers, and how to write to the rest."""

import torch
from torch import Tensor


def is_dense(x: Tensor) -> bool:
    """Whether `x` fills its memory without gaps or repeats, in any order of axes."""
    return x.is_contiguous() or x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).is_contiguous()


def same_order(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors of one shape have the same strides, wherever a stride matters."""
    return all(n == 1 or s == t for n, s, t in zip(a.shape, a.stride(), b.stride(), strict=True))


def arranged_like(x: Tensor, like: Tensor) -> Tensor:
    """`x` in the layout of the dense tensor `like`, copied only if it is not so already."""
    if (x.is_contiguous() and like.is_contiguous()) or same_order(x, like):
        return x
    return torch.empty_like(like, dtype=x.dtype).copy_(x)


def write(target: Tensor, source: Tensor) -> None:
    """`target.copy_(source)`, also into an expanded tensor, whose repeats `source` must share."""
    for axis, stride in enumerate(target.stride()):
        if stride == 0 and target.shape[axis] > 1:
            target, source = target.narrow(axis, 0, 1), source.narrow(axis, 0, 1)
    target.copy_(source)


def is_expanded(x: Tensor) -> bool:
    return not x.is_contiguous() and any(n > 1 and s == 0 for n, s in zip(x.shape, x.stride(), strict=True))
