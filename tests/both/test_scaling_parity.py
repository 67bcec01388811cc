"""Loss scaling gives the same bits in both frameworks, on every back end."""

import json

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
import torch

import fpmix
import fpmix_torch
from fpmix_kernels.backends.native import library
from support import FIXTURES, assert_same_bits, normal, scale_sequence, to_torch, unscaled

STEPS = 16


def random_rule(rng, like_torch):
    rule = {
        "init_scale": float(2 ** rng.uniform(-4, 28)),
        "growth_factor": rng.choice([2.0, 1.1, 3.7]),
        "backoff_factor": rng.choice([0.5, 0.3, 0.9]),
        "growth_interval": int(rng.integers(1, 5)),
    }
    if like_torch:
        # torch multiplies by the factors in float64, so the rules coincide for float32 factors.
        rule = {name: x if isinstance(x, int) else float(np.float32(x)) for name, x in rule.items()}
        return rule | {"hysteresis": 1, "min_scale": 0.0, "max_scale": np.inf, "dynamic": True}
    low, high = sorted(rule["init_scale"] * 2 ** rng.uniform(-4, 4, 2))
    return rule | {"hysteresis": rng.integers(1, 4), "min_scale": low, "max_scale": high, "dynamic": rng.random() < 0.9}


def run_torch(scaler, overflows):
    """The scale and the weight after each step. The weight counts the steps taken."""
    w = torch.zeros((), requires_grad=True)
    optimizer, history = torch.optim.SGD([w], lr=1.0), []
    for overflow in overflows:
        w.grad = scaler.scale(torch.tensor(np.inf if overflow else -1.0))
        scaler.step(optimizer)
        scaler.update()
        history.append((scaler.get_scale(), round(w.item())))
    return history


def run_jax(tx, state, overflows):
    def step(carry, overflow):
        w, state = carry
        w, state = fpmix.apply_gradients(tx, fpmix.scale_loss(jnp.where(overflow, jnp.inf, -1.0), state), state, w)
        return (w, state), jnp.stack([fpmix.scaler_state(state).loss_scale, w.round()])

    (_, state), history = jax.lax.scan(step, (jnp.float32(0), state), overflows)
    return state, history


@pytest.mark.slow_with("portable", "emulated")
def test_random_rules_and_overflow_patterns(backend_or_emulated, request):
    """Each back end gets 40 rules and 25 patterns for each. The slow emulator gets 10 rules."""
    rng = np.random.default_rng(len(backend_or_emulated))
    for number in range(10 if "emulated" in request.node.name else 40):
        rule = random_rule(rng, like_torch := number % 2)
        patterns = rng.random((25, STEPS)) < rng.random((25, 1))
        tx = optax.chain(fpmix.dynamic_scale(**rule), optax.sgd(1.0))
        _, histories = jax.vmap(run_jax, (None, None, 0))(tx, tx.init(0.0), patterns)
        for overflows, history in zip(patterns, np.asarray(histories, np.float64), strict=True):
            np.testing.assert_array_equal(history, run_torch(fpmix_torch.GradScaler(**rule), overflows))
            assert history[:, 0].tolist() == scale_sequence(overflows, **rule)
            np.testing.assert_array_equal(history[:, 1], np.cumsum(~overflows))
            if like_torch:
                theirs = torch.amp.GradScaler("cpu", *list(rule.values())[:4])
                np.testing.assert_array_equal(history, run_torch(theirs, overflows))


@pytest.mark.parametrize("seed", range(4))
def test_a_scaler_resumes_in_the_other_framework(seed):
    rng = np.random.default_rng(seed)
    rule, overflows = random_rule(rng, False), rng.random(3 * STEPS) < 0.4
    first, second, third = np.split(overflows, 3)
    tx, scaler = fpmix.dynamic_scale(optax.sgd(1.0), **rule), fpmix_torch.GradScaler()
    state, _ = run_jax(tx, tx.init(0.0), first)
    scaler.load_state_dict(json.loads(json.dumps(fpmix.scaler_to_dict(state, fpmix.ScaleRule(**rule)))))
    scales = [scale for scale, _ in run_torch(scaler, second)]
    state, history = run_jax(tx, fpmix.scaler_from_dict(tx.init(0.0), scaler.state_dict()), third)
    assert scales + history[:, 0].tolist() == scale_sequence(overflows, **rule)[STEPS:]
    assert fpmix.scaler_state(state).skipped_steps == overflows.sum()


def test_format_1_keeps_opening():
    saved = json.loads((FIXTURES / "scaler_format_1.json").read_text())
    scaler = fpmix_torch.GradScaler()
    scaler.load_state_dict(saved)
    assert scaler.state_dict() == saved
    state = fpmix.scaler_from_dict(fpmix.dynamic_scale().init(None), saved)
    assert [x.item() for x in state] == [4096.0, 17, 2, False, 0.5, 9, 0]


@pytest.mark.parametrize("scale", [1.0, 2.0**16, 1000.0, 0.3, 2.0**126, 2.0**-126])
@pytest.mark.exact_bits
def test_unscaled_gradients_over_every_exponent(kernel_or_pallas, scale):
    rng = np.random.default_rng(0)
    codes = np.arange(2**16, dtype=np.uint16)
    near_flush = np.float32(min(2.0**-126 * scale, 1e38)).view(np.uint32) + np.arange(-40, 40)
    grads = [
        np.concatenate([rng.integers(2**32, size=2**16), near_flush]).astype(np.uint32).view(np.float32),
        codes.view(np.float16),
        codes.view(ml_dtypes.bfloat16),
    ]
    addends = [rng.permutation(g) for g in grads]
    for add_to in (None, addends):
        more = {} if add_to is None else {"add_scale": 3.0}
        expected = [unscaled(g, scale, a, 3.0) for g, a in zip(grads, add_to or [None] * 3, strict=True)]
        in_jax = jax.jit(lambda g, s, a, more=more: fpmix.ops.unscale(g, s, add_to=a, **more))
        assert_same_bits(in_jax(grads, np.float32(scale), add_to)[0], expected)
        tensors, add_to = jax.tree.map(to_torch, (grads, add_to))
        assert_same_bits(fpmix_torch.ops.unscale(tensors, scale, add_to=add_to, **more)[0], expected)


def test_the_native_norm_depends_on_no_framework_thread_count_or_instruction_set():
    grads = [normal(i, n) * np.float32(3.0**i) for i, n in enumerate([300_001, 7, 65_536, 1000, 200_000])]
    norms, threads, isa = set(), torch.get_num_threads(), library.isa()
    try:
        for name in library.supported_isas():
            library.host().fpmix_select_isa(name.encode())
            norms.add(fpmix.ops.unscale(grads, 3.0, backend="native")[2].item())
            for count in (1, 2, 5):
                torch.set_num_threads(count)
                norms.add(fpmix_torch.ops.unscale(list(map(to_torch, grads)), 3.0, backend="native")[2].item())
    finally:
        torch.set_num_threads(threads)
        library.host().fpmix_select_isa(isa.encode())
    assert len(norms) == 1
