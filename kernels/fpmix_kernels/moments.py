"""How Adam's state is laid out: shared by both frameworks and every back end."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

FORMAT = 1
BLOCK = 128
# Smaller tensors, and vectors, would save next to nothing, and are often the sensitive ones.
LEAST_SIZE = 4096


class Moments(NamedTuple):
    """One parameter's. With float32 moments the scales are `None`; `include/fpmix/adam.h` defines the codes."""

    m: Any
    v: Any
    m_scale: Any = None
    v_scale: Any = None


class Hyperparameters(NamedTuple):
    """In the order of the C ABI. A rate is 1 - beta."""

    lr: Any
    m_rate: Any
    v_rate: Any
    eps: Any
    eps_root: Any
    decay: Any


class Item(NamedTuple):
    """One parameter's part in a step."""

    weight: Any
    grad: Any
    """An array, or a `QTensor` in rows with tiles of (1, 128)."""
    moments: Moments
    settings: Any
    """A float32 array of `Hyperparameters`."""
    steps_taken: Any
    flags: int
    number: int
    """The parameter's position, which seeds its rounding."""
    first: Any = None
    """Of a shard, an int32 scalar: the number of its first value in the whole parameter."""


class GradientCheck(NamedTuple):
    """What is known of a step's gradients, which are to be divided by `scale` and multiplied by `factor`."""

    scale: Any
    factor: Any
    found_inf: Any
    norm: Any
    """After `scale`, before `factor`."""


def is_large(shape: Sequence[int]) -> bool:
    return len(shape) > 1 and math.prod(shape) >= LEAST_SIZE


def leading_axes(shape: Sequence[int]) -> int:
    """How many axes count the rows. A row takes in the last axes until it fills a block, but never the first."""
    count = len(shape) - 1
    while count > 1 and math.prod(shape[count:]) < BLOCK:
        count -= 1
    return max(count, 0)


@functools.lru_cache(maxsize=4096)
def as_rows(shape: tuple[int, ...], scale_shape: tuple[int, ...] | None = None) -> tuple[int, int]:
    """The rows and columns of a parameter. The shape of its scales decides, if it has any."""
    count = leading_axes(shape) if scale_shape is None else len(scale_shape) - 1
    return math.prod(shape[:count]), math.prod(shape[count:])


def layout(shape: Sequence[int], v_dtype: str, leading: int | None = None) -> Moments:
    """The shape and dtype name of each array, for moments whose v has this dtype."""
    shape = tuple(shape)
    if v_dtype == "float32":
        return Moments((shape, "float32"), (shape, "float32"))
    leading = leading_axes(shape) if leading is None else leading
    scales = (*shape[:leading], -(-math.prod(shape[leading:]) // BLOCK)), "float32"
    return Moments((shape, "int8"), (shape, v_dtype), scales, scales)
