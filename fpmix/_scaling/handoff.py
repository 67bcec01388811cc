"""How `apply_gradients` talks to fpmix's links inside an opaque chain.

The message travels in a context variable. As an extra argument it would break transforms that take
only some, such as SAM, and be lost under those that take none.
"""

import contextvars
import dataclasses
from typing import Any

import jax
import optax

from fpmix._scaling.scaler import Scaler

message: contextvars.ContextVar[Any] = contextvars.ContextVar("message", default=None)


def update(tx: Any, sent: Any, /, *args: Any, **extra_args: Any) -> tuple[Any, Any]:
    """`tx.update`, during which the links find `sent` in `message`."""
    token = message.set(sent)
    try:
        return tx.update(*args, **extra_args)
    finally:
        message.reset(token)


class Probe:
    """Asks the scaler to identify itself, by raising `Found`."""


class Found(Exception):
    def __init__(self, scaler: Scaler, grads: Any) -> None:
        self.scaler = scaler
        self.grads = grads


@dataclasses.dataclass
class Checked:
    """Tells the scaler that the gradients are finite, and that its state is taken care of."""

    norm: jax.Array


def as_inner(tx: Any, argument: str = "inner") -> optax.GradientTransformationExtraArgs:
    """`tx` as a transform that accepts extra arguments."""
    check_transform(tx, argument)
    if isinstance(tx, optax.MultiSteps):
        return optax.GradientTransformationExtraArgs(tx.init, tx.update)
    return optax.with_extra_args_support(tx)


def check_transform(tx: Any, argument: str) -> None:
    if not (hasattr(tx, "init") and hasattr(tx, "update")):
        raise TypeError(
            f"{argument} must be an optax transform such as optax.adamw(3e-4), not {tx!r}. "
            "Check the order of the arguments; settings go by keyword."
        )
