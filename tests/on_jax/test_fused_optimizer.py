"""An optimizer that is not Adam, written here on the fused base, gets all that the base promises."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fpmix
from fpmix._optim.fused import FusedOptimizer
from fpmix._state.optimizers import FusedState
from fpmix_core.optim.levels import LEVELS
from support import assert_close, assert_same_bits, normal

PARAMS = {"bias": normal(0, 64), "kernel": normal(1, 64, 64)}


@FusedState.register
class MomentumState(NamedTuple):
    count: jax.Array
    nonfinite_steps: jax.Array
    momentum: dict


@dataclasses.dataclass(frozen=True)
class Momentum(FusedOptimizer):
    scales_seen: list

    def check_settings(self):
        pass

    def check_state(self, state):
        assert isinstance(state, MomentumState)

    def init(self, params):
        zeros = jax.tree.map(lambda weight: jnp.zeros_like(weight, jnp.float32), params)
        return MomentumState(jnp.int32(0), jnp.int32(0), zeros)

    def step(self, leaves, structure, state, check, seed):
        self.scales_seen.append(check.scale)
        weights, momenta = [], structure.flatten_up_to(state.momentum)
        for leaf in leaves:
            old = momenta[leaf.number]
            new = 0.9 * old + leaf.grad / check.scale * check.factor + self.weight_decay * leaf.decays * leaf.weight
            momenta[leaf.number] = jnp.where(check.found_inf, old, new)
            weights.append(jnp.where(check.found_inf, leaf.weight, leaf.weight - 0.1 * new).astype(leaf.weight.dtype))
        return weights, state._replace(momentum=structure.unflatten(momenta))


def momentum(scales_seen=None, weight_decay=0.0, mask=None, max_norm=None):
    common = {"weight_decay": weight_decay, "mask": mask, "level": LEVELS["O0"], "max_norm": max_norm, "seed": 0}
    return Momentum([] if scales_seen is None else scales_seen, **common).as_transform()


def train(tx, factors, params=PARAMS):
    """Each step's gradients are the first weights, times a factor."""
    step, state, first = jax.jit(fpmix.apply_gradients, static_argnums=0), tx.init(params), params
    for factor in factors:
        params, state = step(tx, {name: x * np.asarray(factor, x.dtype) for name, x in first.items()}, state, params)
    return params, state


def test_alone_it_clips_masks_skips_and_counts():
    mask = {"bias": False, "kernel": True}
    params, state = train(momentum(weight_decay=0.5, mask=mask, max_norm=1.0), [1, np.inf, 2])
    stock = optax.chain(optax.clip_by_global_norm(1.0), optax.add_decayed_weights(0.5, mask), optax.sgd(0.1, 0.9))
    assert_close(params, train(stock, [1, 2])[0], atol=1e-6)
    assert (state.count, state.nonfinite_steps) == (2, 1)


def test_the_scaler_leaves_unscaling_to_it_and_allows_it_fp16_weights():
    scales_seen, params = [], {"bias": jnp.ones(2, jnp.float16)}
    tx = optax.chain(fpmix.static_scale(8), momentum(scales_seen))
    new_params, _ = fpmix.apply_gradients(tx, {"bias": jnp.full(2, 40, jnp.float16)}, tx.init(params), params)
    assert scales_seen == [8] and new_params["bias"].tolist() == [0.5, 0.5]


def test_a_sum_that_overflowed_does_not_stop_it_for_good():
    params, _ = train(optax.MultiSteps(momentum(), 2), [1, np.nan, 1, 3])
    assert_close(params, jax.tree.map(lambda x: 0.8 * x, PARAMS))


def test_a_plan_with_16_bit_weights_takes_it_and_its_state_is_saved(tmp_path):
    def model(params, x):
        return x @ params["kernel"] + params["bias"]

    plan = fpmix.plan(model, PARAMS, np.ones((1, 64), np.float32), memory_budget=1e9, world_size=2, opt_level="O1")
    sharded = fpmix.shard(model, plan)
    params = sharded.place(PARAMS)
    with pytest.raises(ValueError, match="stock optimizer"):
        sharded.optimizer(optax.sgd(0.1)).init(params)
    tx = sharded.optimizer(momentum())
    _, state = train(tx, [1], params)
    assert state.momentum["kernel"].sharding.shard_shape((64, 64)) == (32, 64)
    fpmix.save(tmp_path, state=state)
    assert_same_bits(fpmix.load(tmp_path, state=tx.init(params))["state"], state)
