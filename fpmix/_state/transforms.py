"""What fpmix takes as an optax transform."""

from collections.abc import Callable
from typing import Any, Protocol

import optax


class Transform(Protocol):
    """Not every one is an `optax.GradientTransformation`: `optax.MultiSteps` is a class of its own."""

    @property
    def init(self) -> Callable[..., Any]: ...
    @property
    def update(self) -> Callable[..., tuple[Any, Any]]: ...


def with_extra_args(tx: Transform, argument: str = "inner") -> optax.GradientTransformationExtraArgs:
    """`tx` as a transform that accepts extra arguments. `argument` names it in an error."""
    check_transform(tx, argument)
    if isinstance(tx, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(tx.init, tx.update)
    return optax.with_extra_args_support(tx)


def check_transform(tx: object, argument: str) -> None:
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise TypeError(
            f"{argument} must be an optax transform such as optax.adamw(3e-4), not {tx!r}. "
            "Check the order of the arguments; settings go by keyword."
        )
