"""All that fpmix's optimizers have in common. A subclass adds its settings, its state and its kernel."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from fpmix import _trees
from fpmix._state import handoff
from fpmix._state.scaler import measure_everywhere
from fpmix._trees import KeyPath, PyTree
from fpmix_core.optim import levels
from fpmix_kernels import formats, scale_rule
from fpmix_kernels.backends.portable import adam as portable
from fpmix_kernels.moments import GradientCheck

# A setting is an array where `optax.inject_hyperparams` gives it.
Scalar = float | jax.Array
ScalarOrSchedule = Scalar | Callable[[jax.Array], ArrayLike]


class _Counters(Protocol):
    """What every fused optimizer's state has. Its class must also register as a `FusedState`."""

    @property
    def count(self) -> jax.Array: ...
    @property
    def nonfinite_steps(self) -> jax.Array: ...
    def _replace(self, *, count: jax.Array, nonfinite_steps: jax.Array) -> Self: ...


State = TypeVar("State", bound=_Counters)


class TrainedLeaf(NamedTuple):
    """A floating-point parameter that is about to be stepped."""

    number: int
    """Its position among all the leaves, which also seeds its rounding."""
    path: KeyPath
    weight: jax.Array
    grad: jax.Array
    decays: bool


def is_known(value: object) -> bool:
    """Whether a setting can be checked now, being neither traced nor a schedule."""
    return not (isinstance(value, jax.core.Tracer) or callable(value))


def at_step(setting: ScalarOrSchedule, count: jax.Array) -> ArrayLike:
    return setting(count) if callable(setting) else setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class FusedOptimizer(abc.ABC, Generic[State]):
    """Takes the scaler's check or makes its own, clips, counts, and turns the new weights into optax's updates."""

    weight_decay: ScalarOrSchedule
    mask: PyTree
    """Which weights decay: a tree of booleans or a prefix of one, a function that gives one, or `None` for all."""
    level: levels.Level
    max_norm: Scalar | None
    seed: int | jax.Array

    @abc.abstractmethod
    def check_settings(self) -> None:
        """Raises if one of the algorithm's own settings is bad."""

    @abc.abstractmethod
    def init(self, params: PyTree) -> State: ...

    @abc.abstractmethod
    def check_state(self, state: State) -> None:
        """Raises if `state` is another optimizer's, or another level's."""

    @abc.abstractmethod
    def step(
        self, leaves: list[TrainedLeaf], structure: PyTreeDef, state: State, check: GradientCheck, seed: jax.Array
    ) -> tuple[list[jax.Array], State]:
        """Each leaf's new weight, and the new state but for its counters. If `check.found_inf`, the old ones."""

    def as_transform(self) -> optax.GradientTransformationExtraArgs:
        self.check_settings()
        if is_known(self.weight_decay):
            levels.check_at_least_zero("weight_decay", self.weight_decay)
        if self.max_norm is not None and is_known(self.max_norm):
            scale_rule.as_max_norm(self.max_norm)
        optimizer = dataclasses.replace(self, seed=levels.as_seed(self.seed)) if is_known(self.seed) else self
        # A closure, as in optax's own. With two methods the transform would pickle, and name this private class.
        return optax.GradientTransformationExtraArgs(lambda params: optimizer.init(params), optimizer.update)

    def update(self, grads: PyTree, state: State, params: PyTree = None, **extra_args: object) -> tuple[PyTree, State]:
        self.check_state(state)
        structure: Any  # mypy cannot see the methods of a `PyTreeDef`.
        keyed, structure = jax.tree.flatten_with_path(grads)
        paths = [path for path, _ in keyed]
        updates = [grad for _, grad in keyed]  # What is not trained keeps its gradient as its update.
        weights = self._stand_in_weights(updates) if params is None else structure.flatten_up_to(params)
        trained = [i for i, weight in enumerate(weights) if _trees.is_inexact(weight)]
        for i in trained:
            _check_leaf(paths[i], weights[i], updates[i])

        message = handoff.current_step()
        arrays, check = self._check_gradients([updates[i] for i in trained], message)
        decays = self._decays(grads if params is None else params)
        leaves = [
            TrainedLeaf(i, paths[i], jnp.asarray(weights[i]), grad, decays[i])
            for i, grad in zip(trained, arrays, strict=True)
        ]
        new_weights, state = self.step(leaves, structure, state, check, jnp.asarray(self.seed, jnp.int32))

        for leaf, new_weight in zip(leaves, new_weights, strict=True):
            # Negated, so that no change is -0.0, which keeps every bit when added.
            updates[leaf.number] = -(leaf.weight.astype(jnp.float32) - new_weight.astype(jnp.float32))
            message.offer_weight(updates[leaf.number], weights[leaf.number], new_weight)
        count = jnp.where(check.found_inf, state.count, optax.safe_increment(state.count))
        nonfinite_steps = state.nonfinite_steps + check.found_inf.astype(jnp.int32)
        return jax.tree.unflatten(structure, updates), state._replace(count=count, nonfinite_steps=nonfinite_steps)

    def _stand_in_weights(self, grads: list[jax.Array]) -> list[jax.Array]:
        """Zeros, for a call with no `params`. Without decay, the updates do not depend on the weights."""
        if not is_known(self.weight_decay) or self.weight_decay:
            raise ValueError("weight decay needs the weights: call tx.update(grads, opt_state, params).")
        return [jnp.zeros_like(grad, jnp.float32) if _trees.is_inexact(grad) else grad for grad in grads]

    def _check_gradients(self, grads: list[jax.Array], message: handoff.Step) -> tuple[list[jax.Array], GradientCheck]:
        """The gradients to read, which are still scaled if they come straight from the scaler, and their check."""
        if offer := message.before_unscaling(grads):
            arrays, check = offer
        else:
            arrays = [jnp.asarray(grad) for grad in grads]
            one = jnp.float32(1)
            found_inf, norm = measure_everywhere(arrays, one)
            check = GradientCheck(scale=one, factor=one, found_inf=found_inf, norm=norm)
        if self.max_norm is not None:
            check = portable.clipped(jnp, check, jnp.asarray(self.max_norm, jnp.float32))
        return arrays, check

    def _decays(self, params: PyTree) -> list[bool]:
        """For each leaf, whether the mask lets it decay."""
        mask = self.mask
        if mask is None:
            mask = True
        # As in optax, a tree of booleans may itself be callable.
        elif callable(mask) and all(map(callable, jax.tree.leaves(mask))):
            mask = mask(params)
        return [bool(decays) for decays in jax.tree.leaves(jax.tree.broadcast(mask, params))]


def _check_leaf(path: KeyPath, weight: ArrayLike, grad: ArrayLike) -> None:
    name = jax.tree_util.keystr(path)
    formats.check_float(f"params{name}", jnp.result_type(weight))
    formats.check_float(f"grads{name}", jnp.result_type(grad))
    if jnp.shape(grad) != jnp.shape(weight):
        raise ValueError(
            f"grads{name} has shape {jnp.shape(grad)}, but its parameter has {jnp.shape(weight)}. "
            "Check the order of the arguments."
        )
