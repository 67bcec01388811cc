"""The FP8 collectives, against NumPy and against each other."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
import torch.distributed as dist
from jax.sharding import PartitionSpec as P

import fpmix
from fpmix_torch import collectives
from ranks import on_ranks
from support import assert_same_bits, normal, relative_error, to_numpy, to_torch

CALLS = [("all_reduce", {}), ("all_reduce", {"op": "mean"}), ("reduce_scatter", {"op": "mean"}), ("all_gather", {})]


def in_jax(name, xs, **options):
    """Each rank's result: on devices if there are enough."""
    function = functools.partial(getattr(fpmix.collectives, name), axis_name="x", **options)
    if len(xs) != 2:
        return jax.jit(jax.vmap(function, axis_name="x"))(xs)
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    return jax.jit(jax.shard_map(lambda x: function(x[0])[None], mesh=mesh, in_specs=P("x"), out_specs=P("x")))(xs)


def in_torch(rank, cases):
    return [to_numpy(getattr(collectives, name)(to_torch(xs[rank]), **options)) for name, xs, options in cases]


def rounded(x):
    blocks = x.astype(np.float64).reshape(-1, 128)
    scale = 2 ** np.ceil(np.log2(np.abs(blocks).max(1, keepdims=True) / 448))
    return ((blocks / scale).astype(ml_dtypes.float8_e4m3fn).astype(np.float64) * scale).reshape(x.shape)


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.exact_bits
def test_both_frameworks_give_the_same_bits(count):
    uneven = normal(0, count, 6, 77) * np.logspace(-30, 30, 6, dtype=np.float32)[:, None]
    poisoned = normal(1, count, 600)
    poisoned[-1, 130], poisoned[0, 599] = np.nan, np.inf
    arrays = uneven, poisoned, normal(2, count, 12, 5, dtype=ml_dtypes.bfloat16), normal(3, count, 0, 4)
    cases = [(name, xs, options) for name, options in CALLS for xs in arrays]
    for (name, xs, options), *results in zip(cases, *on_ranks(count, in_torch, cases), strict=True):
        assert_same_bits(np.stack(results), in_jax(name, xs, **options))
        if name == "all_reduce" and xs is poisoned:
            assert all(np.isnan(x[[130, 599]]).all() and np.isfinite(x[:128]).all() for x in results)


@pytest.mark.exact_bits
def test_values_are_rounded_only_to_travel(backend):
    xs = normal(0, 4, 1024)
    total = rounded(xs).sum(0)
    np.testing.assert_array_equal(in_jax("all_gather", xs)[1], rounded(xs).ravel())
    np.testing.assert_allclose(in_jax("reduce_scatter", xs).ravel(), total, atol=1e-6)
    np.testing.assert_array_equal(in_jax("all_reduce", xs, op="mean")[2], rounded(total / 4))


@pytest.mark.parametrize("count", [8, 64])
@pytest.mark.parametrize("spread", [0.01, 1e3], ids=["near-identical", "independent"])
@pytest.mark.slow_with("64")
def test_the_error_does_not_grow_with_the_ranks(count, spread):
    xs = normal(0, 8192) + spread * normal(1, count, 8192)
    assert 0.02 < relative_error(in_jax("all_reduce", xs)[-1], xs.astype(np.float64).sum(0)) < 0.04


def bytes_sent(rank, size):
    sent = []
    with pytest.MonkeyPatch.context() as patch:
        for name, share in (("all_to_all_single", 2 / 3), ("all_gather", 2)):

            def counted(out, x, *args, call=getattr(dist, name), share=share, **kwargs):  # noqa: B008
                sent.append(x.nbytes * share)
                return call(out, x, *args, **kwargs)

            patch.setattr(dist, name, counted)
        collectives.all_reduce(torch.ones(size))
    return sum(sent)


def test_a_quarter_of_float32s_bytes_travel():
    size = 100_000
    assert 0.25 < on_ranks(3, bytes_sent, size)[0] / (2 * 2 / 3 * 4 * size) <= 0.27
    text = jax.jit(functools.partial(in_jax, "all_reduce")).lower(np.ones((2, size), np.float32)).compile().as_text()
    results = re.findall(r"= (.*?) all-(?:to-all|gather|reduce)\(", text)
    arrays = re.findall(r"(\w+)\[([\d,]+)\]", " ".join(results))
    assert {dtype for dtype, _ in arrays} == {"u8"}
    assert 0.25 < sum(math.prod(map(int, shape.split(","))) for _, shape in arrays) / (2 * 4 * size) <= 0.27


@pytest.mark.parametrize(
    ("name", "x", "options", "message"),
    [
        ("all_reduce", jnp.ones((4, 8)), {"op": "max"}, "Choose from: 'sum', 'mean'"),
        ("all_reduce", jnp.ones((4, 8), int), {}, "must be float32"),
        ("reduce_scatter", jnp.ones((4, 6)), {}, "multiple of 4"),
        ("all_gather", jnp.ones(4), {}, r"x\[None\]"),
    ],
)
def test_bad_input(name, x, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        in_jax(name, x, **options)
