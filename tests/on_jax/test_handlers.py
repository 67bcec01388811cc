"""XLA's handlers, given buffers as its GPU compiler may place them."""

import jax
import jax.numpy as jnp
import optax
import pytest

import fpmix
from support import assert_close, assert_same_bits, normal


@pytest.fixture
def aliasing(monkeypatch):
    """Replaces the aliasing of every native call."""
    call = jax.ffi.ffi_call

    def replace(aliases):
        def changed(*arguments, input_output_aliases, **options):
            return call(*arguments, input_output_aliases=aliases, **options)

        monkeypatch.setattr(jax.ffi, "ffi_call", changed)
        jax.clear_caches()

    yield replace
    jax.clear_caches()


def adam_steps(level, gradient, steps=2):
    dtype = jnp.float32 if level == "O0" else jnp.bfloat16
    params = {"w": jnp.asarray(normal(0, 40, 130), dtype), "b": jnp.asarray(normal(1, 7), dtype)}
    tx = fpmix.adamw(0.1, opt_level=level)
    state = tx.init(params)
    step = jax.jit(lambda p, s: fpmix.apply_gradients(tx, gradient(p), s, p), donate_argnums=0)
    for _ in range(steps):
        params, state = step(params, state)
    return params, state


@pytest.mark.parametrize("level", ["O0", "O3"])
def test_adam_without_aliasing(native_or_emulated, aliasing, level):
    def gradient(params):
        return jax.tree.map(jnp.sin, params)

    expected = adam_steps(level, gradient)
    aliasing({})
    assert_same_bits(adam_steps(level, gradient), expected)


def test_adam_on_a_gradient_that_is_the_weight_itself(native_or_emulated):
    params, _ = adam_steps("O0", lambda params: params, steps=1)
    start = {"w": normal(0, 40, 130), "b": normal(1, 7)}
    tx = optax.adamw(0.1)
    assert_close(params, optax.apply_updates(start, tx.update(start, tx.init(start), start)[0]), atol=1e-5)


def test_unscale_without_aliasing(native_or_emulated, aliasing):
    aliasing({})
    grad, addend = normal(0, 300), normal(1, 300)
    assert_same_bits(fpmix.ops.unscale([grad], 4.0, add_to=[addend])[0], [grad / 4 + addend])


def test_unscale_of_arrays_that_are_passed_twice(native_or_emulated):
    def crossed(a, b):
        return fpmix.ops.unscale([a, b, a], 2.0, add_to=[b, a, a])[0]

    a, b = normal(0, 300), normal(1, 300)
    results = jax.jit(crossed, donate_argnums=(0, 1))(jnp.asarray(a), jnp.asarray(b))
    assert_same_bits(results, [a / 2 + b, b / 2 + a, a / 2 + a])


def test_a_result_that_lies_over_another_argument_is_refused(native_or_emulated, aliasing):
    # The first gradient's buffer goes to the second result.
    aliasing({2: 4})
    with pytest.raises(jax.errors.JaxRuntimeError, match="optimization_barrier"):
        jax.block_until_ready(fpmix.ops.unscale([normal(0, 300), normal(1, 300)], 2.0))
