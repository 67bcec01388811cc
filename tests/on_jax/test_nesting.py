"""Arrangements of transforms: each is right, or refused with the right one shown."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fpmix
from support import assert_close

PARAMS = {"a": jnp.zeros(2), "b": jnp.zeros(2)}
LABELS = {"a": "a", "b": "b"}
SGD = optax.sgd(1.0)
scaler = functools.partial(fpmix.dynamic_scale, init_scale=8)


def train(tx, values, stepper=fpmix.apply_gradients):
    """Each value fills one step's true gradients."""

    @jax.jit
    def step(params, state, value):
        grads = jax.tree.map(lambda p: jnp.full_like(p, value * fpmix.scaler_state(state).loss_scale), params)
        return stepper(tx, grads, state, params)

    params, state = PARAMS, tx.init(PARAMS)
    for value in values:
        params, state = step(params, state, value)
    return params, fpmix.scaler_state(state)


def by_update(tx, grads, state, params):
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


@pytest.mark.parametrize(
    ("tx", "stepper"),
    [
        (scaler(optax.MultiSteps(SGD, 2)), fpmix.apply_gradients),
        (scaler(optax.MultiSteps(SGD, 2)), by_update),
        (optax.chain(scaler(), optax.MultiSteps(SGD, 2)), fpmix.apply_gradients),
    ],
)
def test_a_bad_microbatch_is_dropped(tx, stepper):
    params, state = train(tx, [1.0, np.nan, 3.0, 5.0, 7.0], stepper)
    assert params["a"].tolist() == [-8, -8] and state.skipped_steps == 1


@pytest.mark.parametrize(
    "tx",
    [
        optax.apply_if_finite(optax.chain(scaler(), SGD), 5),
        optax.chain(scaler(), optax.apply_if_finite(SGD, 5)),
        optax.chain(scaler(), optax.partition({"a": SGD, "b": SGD}, LABELS)),
        optax.chain(optax.chain(optax.identity(), scaler()), optax.clip_by_global_norm(100.0), SGD),
        optax.named_chain(("scale", scaler()), ("step", SGD)),
        optax.inject_hyperparams(lambda rate, limit: optax.chain(scaler(max_norm=limit), optax.sgd(rate)))(1.0, 99.0),
        optax.chain(scaler(), optax.inject_hyperparams(optax.sgd)(1.0)),
        fpmix.with_policy(optax.chain(scaler(), SGD), "fp16"),
        optax.GradientTransformation(scaler(SGD).init, scaler(SGD).update),
        optax.chain(scaler(), optax.GradientTransformationExtraArgs(SGD.init, lambda g, s, p: SGD.update(g, s))),
    ],
)
def test_arrangements_that_work(tx):
    params, state = train(tx, [1.0, np.inf, 2.0])
    assert_close(params, {"a": np.full(2, -3), "b": np.full(2, -3)})
    assert (state.loss_scale, state.skipped_steps) == (4, 1)


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (optax.MultiSteps(optax.chain(scaler(), SGD), 2), r"dynamic_scale\(optax.MultiSteps"),
        (optax.chain(optax.clip_by_global_norm(1.0), scaler(), SGD), "Put the scaler first"),
        (optax.chain(SGD, scaler()), "Put the scaler first"),
        (optax.chain(scaler(), scaler(), SGD), "2 loss scalers"),
        (scaler(scaler(SGD)), "2 loss scalers"),
        (optax.partition({"a": scaler(SGD), "b": SGD}, LABELS), "Put it ahead"),
        (optax.partition({"a": scaler(SGD), "b": scaler(SGD)}, LABELS), "2 loss scalers"),
        (scaler(optax.MultiSteps(SGD, 2), max_norm=1.0), "Clip inside"),
        (optax.chain(scaler(max_norm=1.0), optax.MultiSteps(SGD, 2)), "Clip inside"),
        (optax.GradientTransformation(scaler(SGD).init, lambda g, s, p: (g, s)), "does not reach"),
    ],
)
def test_arrangements_that_are_refused(tx, message):
    with pytest.raises(ValueError, match=message):
        fpmix.apply_gradients(tx, PARAMS, tx.init(PARAMS), PARAMS)


def test_the_search_for_the_scaler_runs_nothing_after_it_and_leaves_nothing_behind():
    calls = []

    def noting(name):
        def update(grads, params):
            calls.append(name)
            return grads

        return optax.stateless(update)

    tx = optax.chain(noting("ahead"), scaler(), noting("after"), SGD)
    fpmix.apply_gradients(tx, PARAMS, tx.init(PARAMS), PARAMS)
    assert calls == ["ahead", "ahead", "after"]
    with pytest.warns(UserWarning, match="stepped by tx.update"):
        tx.update(PARAMS, tx.init(PARAMS), PARAMS)


def test_a_masked_scaler_is_refused_under_plain_update_too():
    with pytest.raises(ValueError, match="Put it ahead"):
        train(optax.partition({"a": scaler(SGD), "b": SGD}, LABELS), [1.0], by_update)


def test_fp16_parameters_need_masters():
    params = jnp.ones(2, jnp.float16)
    tx = optax.chain(scaler(), optax.adam(1e-3))
    with pytest.raises(ValueError, match="with_policy"):
        fpmix.apply_gradients(tx, params, tx.init(params), params)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fpmix.dynamic_scale(1024.0), TypeError, "inner must be an optax transform"),
        (lambda: fpmix.dynamic_scale(max_norm=0), ValueError, "max_norm"),
        (lambda: fpmix.dynamic_scale(period=5), TypeError, "Choose from: init_scale"),
        (lambda: fpmix.static_scale(0), ValueError, "scale must be"),
        (lambda: fpmix.apply_gradients(PARAMS, SGD, (), PARAMS), TypeError, "order of the arguments"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
