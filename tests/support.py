"""Comparisons and references that the tests share. Nothing here uses fpmix."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import ml_dtypes
import numpy as np

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
TINY = 2.0**-126
DEVICE = os.environ.get("FPMIX_TEST_DEVICE", "cpu")
# Tensor cores keep fewer bits of a sum than float32 has.
PRODUCT_ERROR = 1e-6 if DEVICE == "cpu" else 1e-3


def to_numpy(x):
    if hasattr(x, "detach"):
        x, name = x.detach().cpu(), str(x.dtype).removeprefix("torch.")
        if name.startswith(("bfloat", "float8")):
            torch = sys.modules["torch"]
            return x.view(torch.int16 if x.itemsize == 2 else torch.uint8).numpy().view(getattr(ml_dtypes, name))
        return x.numpy()
    return np.asarray(jax.random.key_data(x) if str(getattr(x, "dtype", "")).startswith("key") else x)


def to_torch(x):
    import torch

    x = np.array(x)
    if x.dtype.name.startswith(("bfloat", "float8")):
        return to_torch(x.view(np.int16 if x.itemsize == 2 else np.uint8)).view(getattr(torch, x.dtype.name))
    return torch.from_numpy(x).to(DEVICE)


def assert_same_bits(actual, expected):
    """Two trees of either framework's arrays have the same types and bits. All NaNs count as equal."""
    actual, expected = jax.tree.leaves(actual), jax.tree.leaves(expected)
    assert len(actual) == len(expected)
    for a, e in zip(map(to_numpy, actual), map(to_numpy, expected), strict=True):
        assert (a.dtype, a.shape) == (e.dtype, e.shape)
        np.testing.assert_array_equal(a != a, e != e)
        a, e = (np.ascontiguousarray(x[x == x]) for x in (a, e))
        unsigned = f"u{min(a.itemsize, 8)}"
        np.testing.assert_array_equal(a.view(unsigned), e.view(unsigned))


def assert_close(actual, expected, rtol=1e-5, atol=0.0):
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(to_numpy(a), to_numpy(e), rtol=rtol, atol=atol)


def relative_error(actual, expected):
    """The L2 distance of two trees, relative to the second's norm."""
    a, e = (
        np.concatenate([to_numpy(x).astype(np.float64).ravel() for x in jax.tree.leaves(tree)])
        for tree in (actual, expected)
    )
    return np.linalg.norm(a - e) / np.linalg.norm(e)


def normal(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def flushed(x):
    """Float32, with subnormals as zeros. A float64 is judged before it is rounded."""
    with np.errstate(all="ignore"):
        return np.where(np.abs(x) < TINY * (1 - 2.0**-25), np.copysign(0, x), x).astype(np.float32)


def unscaled(grad, scale, add_to=None, add_scale=1.0):
    """What `unscale` must give for one array."""

    def term(x, scale):
        return flushed(flushed(x.astype(np.float32)).astype(np.float64) * np.float64(1 / np.float32(scale)))

    with np.errstate(all="ignore"):
        return term(grad, scale) if add_to is None else flushed(term(grad, scale) + term(add_to, add_scale))


def scale_sequence(overflows, *, init_scale, growth_factor, backoff_factor, growth_interval, **limits):
    """The scale after each step, by the rule as the manual states it."""
    f32 = np.float32
    scale, clean, patience, scales = f32(init_scale), 0, limits["hysteresis"], []
    for overflow in overflows:
        target = scale
        if overflow:
            clean, patience = 0, max(patience - 1, 0)
            if patience == 0:
                target = min(scale, max(scale * f32(backoff_factor), f32(limits["min_scale"])))
        elif (clean := clean + 1) >= growth_interval:
            clean, patience = 0, limits["hysteresis"]
            target = max(scale, min(scale * f32(growth_factor), f32(limits["max_scale"])))
        scale = target if limits["dynamic"] else scale
        scales.append(float(scale))
    return scales


def run(*command, cwd=ROOT, check=True, **environment):
    """Runs a program on one JAX device, as a user would. Returns it, with its output in `stdout`."""
    env = {k: v for k, v in os.environ.items() if k not in ("JAX_NUM_CPU_DEVICES", "FPMIX_BACKEND", "PYTHONPATH")}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 900}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env | environment, **options)
    assert not (check and done.returncode), done.stdout
    return done


def python(code, **options):
    return run(sys.executable, "-c", code, **options).stdout
