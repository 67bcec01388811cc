"""torch under the names that the portable kernels use. This module is their `xp`."""

from torch import (
    Tensor,
    abs,
    any,
    bfloat16,
    bool,
    clip,
    copysign,
    dtype,
    finfo,
    float16,
    float32,
    int32,
    isfinite,
    max,
    maximum,
    minimum,
    nan,
    sqrt,
    stack,
    sum,
    where,
    zeros_like,
)


def astype(x: Tensor, to: dtype) -> Tensor:
    return x.to(to)
