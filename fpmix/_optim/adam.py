"""`adamw` and `adam`: the fused kernel as optax transforms."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from fpmix import _trees
from fpmix._ops import adam as kernel
from fpmix._state import adam as states
from fpmix._state import handoff
from fpmix._state.adam import AdamState
from fpmix._state.scaler import measure_everywhere
from fpmix_core.optim import levels
from fpmix_kernels import abi, formats, scale_rule
from fpmix_kernels.backends.portable import adam as portable
from fpmix_kernels.moments import GradientCheck, Hyperparameters, Item


def adamw(
    learning_rate: Any,
    b1: Any = 0.9,
    b2: Any = 0.999,
    eps: Any = 1e-8,
    eps_root: Any = 0.0,
    mu_dtype: Any = None,
    weight_decay: Any = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
    opt_level: str = "O0",
    max_norm: Any = None,
    seed: Any = 0,
) -> optax.GradientTransformationExtraArgs:
    """`optax.adamw` as one kernel, with low-bit moments. A step with a non-finite gradient is skipped.

    Stepped by `apply_gradients`, alone or after `dynamic_scale`, it updates the weights in place.

    Args:
        opt_level: "O0" and "O1" keep float32 moments, "O2" 8 and 16 bits, "O3" 8 and 8.
        max_norm: Clips the gradients to this global L2 norm, in the same pass.
        seed: Seeds the stochastic rounding of moments and 16-bit weights.
    """
    settings = learning_rate, b1, b2, eps, eps_root, weight_decay, mask
    return _Adam(*settings, abi.DECOUPLED, nesterov, levels.as_level(opt_level), max_norm, seed).checked(mu_dtype)


def adam(
    learning_rate: Any,
    b1: Any = 0.9,
    b2: Any = 0.999,
    eps: Any = 1e-8,
    eps_root: Any = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
    weight_decay: Any = 0.0,
    mask: Any = None,
    opt_level: str = "O0",
    max_norm: Any = None,
    seed: Any = 0,
) -> optax.GradientTransformationExtraArgs:
    """`fpmix.adamw` with coupled weight decay, which is added to the gradient."""
    settings = learning_rate, b1, b2, eps, eps_root, weight_decay, mask
    return _Adam(*settings, abi.COUPLED, nesterov, levels.as_level(opt_level), max_norm, seed).checked(mu_dtype)


def _is_known(value: Any) -> bool:
    return not (isinstance(value, jax.core.Tracer) or callable(value))


@dataclasses.dataclass(frozen=True)
class _Adam:
    learning_rate: Any
    b1: Any
    b2: Any
    eps: Any
    eps_root: Any
    weight_decay: Any
    mask: Any
    decay_flag: int
    nesterov: bool
    level: levels.Level
    max_norm: Any
    seed: Any

    def checked(self, mu_dtype: Any) -> optax.GradientTransformationExtraArgs:
        if mu_dtype is not None:
            raise ValueError("mu_dtype is not supported: opt_level sets the moments' format. Try opt_level='O2'.")
        if any(getattr(beta, "dtype", None) in (jnp.bfloat16, jnp.float16) for beta in (self.b1, self.b2)):
            raise TypeError(
                "b1 and b2 are 16-bit, in which 0.999 rounds to 1. optax.inject_hyperparams gives them the "
                "parameters' type: pass it hyperparam_dtype=jnp.float32."
            )
        for name in ("learning_rate", "eps", "eps_root", "weight_decay"):
            if _is_known(value := getattr(self, name)):
                levels.check_at_least_zero(name, value)
        if _is_known(self.b1) and _is_known(self.b2):
            levels.check_betas(("b1", "b2"), self.b1, self.b2, self.level)
        if self.max_norm is not None and _is_known(self.max_norm):
            scale_rule.as_max_norm(self.max_norm)
        seed = levels.as_seed(self.seed) if _is_known(self.seed) else self.seed
        update = dataclasses.replace(self, seed=seed).update
        return optax.GradientTransformationExtraArgs(lambda params: states.initial(params, self.level), update)

    def update(self, grads: Any, state: AdamState, params: Any = None, **_: Any) -> tuple[Any, AdamState]:
        states.check_format(state, self.level)
        keyed, structure = jax.tree.flatten_with_path(grads)
        updates = [grad for _, grad in keyed]
        weights, moments = self._weights(grads, params, structure), state.moments(structure)
        trained = [i for i, weight in enumerate(weights) if _trees.is_inexact(weight)]
        for i in trained:
            path, grad = keyed[i]
            formats.check_float(f"params{jax.tree_util.keystr(path)}", jnp.result_type(weights[i]))
            formats.check_float(f"grads{jax.tree_util.keystr(path)}", jnp.result_type(grad))
            if jnp.shape(grad) != jnp.shape(weights[i]):
                raise ValueError(
                    f"grads{jax.tree_util.keystr(path)} has shape {jnp.shape(grad)}, but its parameter has "
                    f"{jnp.shape(weights[i])}. Check the order of the arguments."
                )
            states.check_moments(path, jnp.shape(grad), moments[i], self.level)

        step = handoff.current_step()
        arrays, verdict = self._judged([updates[i] for i in trained], step)
        settings, flags = self._settings(state.count), self._flags(grads if params is None else params)
        items = [
            Item(jnp.asarray(weights[i]), grad, moments[i], settings, jnp.asarray(state.count, jnp.int32), flags[i], i)
            for i, grad in zip(trained, arrays, strict=True)
        ]
        stepped = kernel.step(items, verdict, jnp.asarray(self.seed, jnp.int32))
        for item, (weight, new) in zip(items, stepped, strict=True):
            # Negated, so that no change is -0.0, which keeps every bit when added.
            update = -(item.weight.astype(jnp.float32) - weight.astype(jnp.float32))
            updates[item.number], moments[item.number] = update, new
            step.offer_weight(update, weights[item.number], weight)
        count = jnp.where(verdict.found_inf, state.count, optax.safe_increment(state.count))
        skipped = state.nonfinite_steps + verdict.found_inf.astype(jnp.int32)
        state = state.with_moments(structure, moments)._replace(count=count, nonfinite_steps=skipped)
        return jax.tree.unflatten(structure, updates), state

    def _weights(self, grads: Any, params: Any, structure: Any) -> list[Any]:
        if params is not None:
            return structure.flatten_up_to(params)
        if not _is_known(self.weight_decay) or self.weight_decay:
            raise ValueError("weight decay needs the weights: call tx.update(grads, opt_state, params).")
        return [jnp.zeros_like(g, jnp.float32) if _trees.is_inexact(g) else g for g in jax.tree.leaves(grads)]

    def _judged(self, grads: list[Any], step: handoff.Step) -> tuple[list[jax.Array], GradientCheck]:
        """The gradients to read, which are still scaled if they come straight from the scaler."""
        if (handed := step.before_unscaling(grads)) is None:
            arrays, one = list(map(jnp.asarray, grads)), jnp.float32(1)
            handed = arrays, GradientCheck(one, one, *measure_everywhere(arrays, one))
        arrays, verdict = handed
        if self.max_norm is not None:
            verdict = portable.clipped(jnp, verdict, jnp.asarray(self.max_norm, jnp.float32))
        return arrays, verdict

    def _settings(self, count: jax.Array) -> jax.Array:
        rate, decay = (x(count) if callable(x) else x for x in (self.learning_rate, self.weight_decay))
        settings = Hyperparameters(rate, 1 - self.b1, 1 - self.b2, self.eps, self.eps_root, decay)
        return jnp.stack([jnp.asarray(x, jnp.float32) for x in settings])

    def _flags(self, params: Any) -> list[int]:
        # As in optax, a tree of booleans may itself be callable.
        is_function = callable(self.mask) and all(map(callable, jax.tree.leaves(self.mask)))
        mask = self.mask(params) if is_function else True if self.mask is None else self.mask
        decays = jax.tree.leaves(jax.tree.broadcast(mask, params))
        return [(self.decay_flag if x else 0) | (abi.NESTEROV if self.nesterov else 0) for x in decays]
