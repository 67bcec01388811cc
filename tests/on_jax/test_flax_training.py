"""`linen.TrainState`, `nnx.Optimizer` and `with_policy`."""

import functools

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx

import fpmix
from support import assert_close, assert_same_bits, normal

X = jnp.asarray(normal(0, 8, 4))
ADAMW = optax.adamw(1e-2)
TX = optax.chain(fpmix.dynamic_scale(init_scale=256), ADAMW)


def test_train_state():
    model = nn.Dense(3)
    params = model.init(jax.random.key(0), X)

    def loss(params, x):
        return jnp.mean(model.apply(params, x) ** 2)

    @jax.jit
    def step(state, x):
        return state.apply_gradients(grads=fpmix.value_and_grad(loss, state)(state.params, x)[1])

    start = fpmix.linen.TrainState.create(apply_fn=model.apply, params=params, tx=TX)
    state = step(start, X)
    updates, _ = ADAMW.update(jax.grad(loss)(params, X), ADAMW.init(params), params)
    assert_close(state.params, optax.apply_updates(params, updates))
    after = step(state, X * np.inf)
    assert_same_bits((after.params, after.opt_state[1], after.step), (state.params, state.opt_state[1], state.step))
    assert (after.step, fpmix.scaler_state(after).loss_scale) == (1, 128)
    assert_same_bits(flax.serialization.from_bytes(start, flax.serialization.to_bytes(after)), after)


@pytest.mark.parametrize("jit", [nnx.jit, lambda f: f])
def test_nnx_optimizer(jit):
    model, twin = (nnx.Linear(4, 3, rngs=nnx.Rngs(0)) for _ in range(2))
    optimizer, plain = fpmix.nnx.Optimizer(model, TX, wrt=nnx.Param), nnx.Optimizer(twin, ADAMW, wrt=nnx.Param)

    def loss(model, x):
        return jnp.mean(model(x) ** 2)

    @jit
    def step(model, optimizer, x):
        value, grads = fpmix.value_and_grad(loss, optimizer)(model, x=x)
        optimizer.update(model, grads)
        return value

    for _ in range(3):
        assert_close(step(model, optimizer, X), loss(twin, X))
        plain.update(twin, nnx.grad(loss)(twin, X))
        before = jax.tree.leaves((model, optimizer.opt_state[1], optimizer.step))
        step(model, optimizer, X * np.inf)
        assert_same_bits((model, optimizer.opt_state[1], optimizer.step), before)
    assert_close(model, twin)
    assert (optimizer.step[...], fpmix.scaler_state(optimizer).loss_scale) == (3, 32)


def test_nnx_value_and_grad_advances_state():
    model = nnx.BatchNorm(4, rngs=nnx.Rngs(0), momentum=0.0)
    state = fpmix.dynamic_scale(init_scale=4).init(None)
    only_bias = nnx.DiffState(0, nnx.PathContains("bias"))
    _, grads = fpmix.value_and_grad(lambda m: m(X).sum(), state, argnums=only_bias)(model)
    assert_close(grads, np.full(4, 32))
    assert_close(model.mean[...], X.mean(0))


@pytest.mark.parametrize("param", ["fp16", "bf16"])
def test_masters_keep_small_updates_and_weights_land_on_them(param):
    policy = fpmix.Policy("fp16", param=param)
    tx = optax.chain(fpmix.dynamic_scale(init_scale=1024), fpmix.with_policy(optax.adam(1e-5), policy))
    full = {"w": jnp.asarray(normal(0, 1000) * np.logspace(-6, 0, 1000, dtype=np.float32))}
    params, state = policy.cast_to_param(full), tx.init(full)
    plain = optax.adam(1e-5)
    step, plain_step = (jax.jit(functools.partial(fpmix.apply_gradients, t)) for t in (tx, plain))
    plain_state, grads = plain.init(full), jax.tree.map(jnp.ones_like, params)
    for _ in range(300):
        params, state = step(grads, state, params)
        full, plain_state = plain_step({"w": jnp.full(1000, 1 / 1024)}, plain_state, full)
        assert (params["w"] == policy.cast_to_param(state[1].masters["w"])).all()
    assert_close(state[1].masters, full, atol=1e-8)


def test_a_weight_changed_from_outside_replaces_its_master():
    tx = fpmix.with_policy(optax.sgd(0.5), "fp16")
    params = jnp.ones(2, jnp.float16)
    assert fpmix.apply_gradients(tx, params, tx.init(params), params.at[0].set(4))[0].tolist() == [3.5, 0.5]
    with pytest.raises(ValueError, match="needs the weights"):
        tx.update(params, tx.init(params))
