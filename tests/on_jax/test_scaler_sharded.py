import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import fpmix
from support import assert_close, normal

PARAMS = {"part": jnp.zeros(4), "whole": jnp.zeros(2)}
GRADS = {"part": jnp.array([8.0, 0, 16, 0]), "whole": jnp.array([16.0, 0])}
BAD = {**GRADS, "part": GRADS["part"].at[3].set(np.nan)}
SPECS = {"part": P("x"), "whole": P()}


def by_update(tx, grads, state, params):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def check(step, state):
    params, after = step(GRADS, state, PARAMS)
    assert_close(fpmix.scaler_state(after).grad_norm, 3)
    assert_close(params, jax.tree.map(lambda g: -g / 24, GRADS))
    params, after = step(BAD, state, PARAMS)
    assert not any(np.any(x) for x in jax.tree.leaves(params))
    assert [float(shard.data) for shard in fpmix.scaler_state(after).loss_scale.addressable_shards] == [4, 4]


@pytest.mark.parametrize("stepper", [fpmix.apply_gradients, by_update])
@pytest.mark.parametrize("axis_name", [None, "x"])
@pytest.mark.slow_with("portable")
def test_shard_map_counts_each_value_once_and_skips_together(backend, mesh, axis_name, stepper):
    tx = fpmix.dynamic_scale(optax.sgd(1.0), init_scale=8, max_norm=1.0, axis_name=axis_name)
    specs = {"in_specs": (SPECS, P(), SPECS), "out_specs": (SPECS, P())}
    check(jax.jit(jax.shard_map(functools.partial(stepper, tx), mesh=mesh, **specs)), tx.init(PARAMS))


@pytest.mark.parametrize("stepper", [fpmix.apply_gradients, by_update])
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_jit(axis_type, stepper):
    mesh = jax.make_mesh((2,), ("x",), axis_types=(axis_type,))
    tx = fpmix.dynamic_scale(optax.sgd(1.0), init_scale=8, max_norm=1.0)
    step = jax.jit(functools.partial(stepper, tx))
    place = functools.partial(jax.device_put, device={k: NamedSharding(mesh, spec) for k, spec in SPECS.items()})
    with jax.set_mesh(mesh):
        check(lambda grads, state, params: step(place(grads), state, place(params)), tx.init(PARAMS))
        assert "all-gather" not in step.lower(place(GRADS), tx.init(PARAMS), place(PARAMS)).compile().as_text()


@pytest.mark.parametrize("mapper", [jax.pmap, jax.vmap])
def test_untyped_axes_agree_by_axis_name(backend, mapper):
    tx = optax.chain(fpmix.dynamic_scale(init_scale=8, axis_name="i"), optax.sgd(1.0))
    step = mapper(lambda g: fpmix.apply_gradients(tx, g, tx.init(g), jnp.zeros(())), axis_name="i")
    params, state = step(jnp.array([8.0, np.nan]))
    assert params.tolist() == [0, 0] and fpmix.scaler_state(state).loss_scale.tolist() == [4, 4]
    clipping = fpmix.dynamic_scale(optax.sgd(1.0), axis_name="i", max_norm=1.0)
    with pytest.raises(ValueError, match="copies or parts"):
        mapper(lambda g: clipping.update(g, clipping.init(g)), axis_name="i")(jnp.ones(2))


def test_data_parallel_equals_one_device(backend, mesh):
    tx = optax.chain(fpmix.dynamic_scale(init_scale=64, max_norm=1.0), optax.sgd(0.1))
    w, x = jnp.asarray(normal(0, 4, 3)), jnp.asarray(normal(1, 8, 4))

    def step(reduce, w, state, x):
        _, grads = fpmix.value_and_grad(fpmix.wrap(lambda w: reduce(jnp.mean((x @ w) ** 2)), "fp16"), state)(w)
        return fpmix.apply_gradients(tx, grads, state, w)

    on_shards = functools.partial(step, lambda loss: jax.lax.pmean(loss, "x"))
    sharded = jax.shard_map(on_shards, mesh=mesh, in_specs=(P(), P(), P("x")), out_specs=P())
    assert_close(jax.jit(sharded)(w, tx.init(w), x), step(lambda loss: loss, w, tx.init(w), x), rtol=5e-3)
