"""How `apply_gradients` talks to fpmix's links inside an opaque chain.

The message travels in a context variable. As an extra argument it would break transforms that take
only some, such as SAM, and be lost under those that take none.
"""

import contextvars
import dataclasses
import operator
from typing import Any, NamedTuple

import jax
import optax

from fpmix import _trees
from fpmix._state.scaler import Scaler
from fpmix_kernels.moments import GradientCheck
from fpmix_kernels.pickling import pickled_as

message: contextvars.ContextVar[Any] = contextvars.ContextVar("message", default=None)


def update(tx: Any, sent: Any, /, *args: Any, **extra_args: Any) -> tuple[Any, Any]:
    """`tx.update`, during which the links find `sent` in `message`."""
    token = message.set(sent)
    try:
        return tx.update(*args, **extra_args)
    finally:
        message.reset(token)


@pickled_as("fpmix._ReductionState")
class ReductionState(NamedTuple):
    """The state of `reduce_gradients`, which is empty."""


@dataclasses.dataclass
class Probe:
    """Asks the scaler to identify itself, by raising `Found`."""

    grads: Any
    """What the scaler should be given."""
    reductions: int = 0

    def follow(self, grads: Any, reduced: Any) -> None:
        """A reduction over devices may come ahead of the scaler, since the scale passes through it."""
        if self.is_untouched(grads):
            self.grads, self.reductions = reduced, self.reductions + 1

    def is_untouched(self, grads: Any) -> bool:
        given, seen = jax.tree.leaves(self.grads), jax.tree.leaves(grads)
        return len(given) == len(seen) and all(map(operator.is_, given, seen))


class Found(Exception):
    def __init__(self, scaler: Scaler, grads: Any) -> None:
        self.scaler = scaler
        self.grads = grads


@dataclasses.dataclass
class Step:
    """One call of `tx.update`, in which links leave shortcuts for each other.

    Each link still returns its ordinary result. A shortcut is taken only if that very result
    arrives, so that no other link has changed it; XLA then drops what computed it.
    """

    norm: jax.Array | None = None
    """Tells the scaler that the gradients are finite, and that its state is taken care of."""
    reductions_done: int = 0
    """How many of the reductions to come have been made already, for the scaler to check their result."""
    _unscaling: tuple[list[Any], list[Any], GradientCheck] | None = None
    _weights: dict[int, tuple[Any, Any, Any]] = dataclasses.field(default_factory=dict)

    def offer_unscaling(self, unscaled: Any, grads: Any, verdict: GradientCheck) -> None:
        after, before = ([x for x in jax.tree.leaves(tree) if _trees.is_float(x)] for tree in (unscaled, grads))
        self._unscaling = after, before, verdict

    def before_unscaling(self, grads: list[Any]) -> tuple[list[Any], GradientCheck] | None:
        """If `grads` is all that the scaler gave: what it was given, and what it found."""
        if self._unscaling is None:
            return None
        after, before, verdict = self._unscaling
        same = len(grads) == len(after) == len(before) and all(map(operator.is_, grads, after))
        return (list(map(jax.numpy.asarray, before)), verdict) if same else None

    def offer_weight(self, update: Any, old: Any, new: Any) -> None:
        self._weights[id(update)] = update, old, new

    def new_weight(self, update: Any, old: Any) -> Any:
        """`old + update`, if the link that made `update` has it already."""
        _, offered_for, new = self._weights.get(id(update), (None, None, None))
        return new if offered_for is old else None


def current_step() -> Step:
    sent = message.get()
    return sent if isinstance(sent, Step) else Step()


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
