"""What a loss scaler tells a fused optimizer."""

from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")


class GradientCheck(NamedTuple, Generic[T]):
    """What is known of a step's gradients, which are to be divided by `scale` and multiplied by `factor`."""

    scale: T
    factor: T
    found_inf: T
    norm: T
    """After `scale`, before `factor`."""
