"""What the shared tests leave out: races, lowering for real devices, and the Hopper kernel."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import PartitionSpec as P

import fp8_reference as reference
from fpmix import ops
from fpmix_kernels.backends.pallas.matmul import matmul_nt
from fpmix_kernels.backends.pallas.unscale import unscale
from support import assert_same_bits, normal, relative_error, unscaled

TILES = [(None, None), ((1, -1), (1, -1)), ((1, 128), (128, 128))]


def product(blocks, format="e5m2", **options):
    """The kernel as a function of nothing but arrays, those arrays, and the right result."""
    inputs = list(
        zip((reference.wide(0, 130, 700), reference.wide(1, 200, 700)), (format, "e4m3"), blocks, strict=True)
    )
    a, b = (reference.rounded(*x) for x in inputs)
    arrays = [array for x in inputs for array in reference.quantize(*x)[:2]]
    return jax.jit(functools.partial(matmul_nt, blocks=blocks, dtype=jnp.float32, **options)), arrays, a @ b.T


def test_the_tpu_kernels_on_a_simulated_tpu(capfd):
    simulated = pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2)
    function, arrays, expected = product(TILES[2], hopper=False, interpret=simulated)
    assert relative_error(function(*arrays), expected) < 1e-6
    grad = normal(0, 140_000)
    assert_same_bits(unscale([grad], None, np.float32(3), np.float32(1), interpret=simulated)[0], unscaled(grad, 3))
    assert "RACE" not in capfd.readouterr().out


@pytest.mark.skipif(not hasattr(plgpu, "InterpretGPUParams"), reason="needs jax 0.11")
@pytest.mark.parametrize(("blocks", "format"), list(zip(TILES, ["e5m2", "e4m3", "e4m3"], strict=True)), ids=str)
def test_the_hopper_kernel_on_a_simulated_gpu(blocks, format):
    function, arrays, expected = product(blocks, format, hopper=True, interpret=plgpu.InterpretGPUParams())
    assert relative_error(function(*arrays), expected) < 1e-6


@pytest.mark.parametrize(("platform", "call"), [("tpu", "tpu_custom_call"), ("cuda", "mosaic_gpu")])
@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
def test_the_product_lowers(platform, call, format):
    function, arrays, _ = product(TILES[2], format, hopper=platform == "cuda", interpret=False)
    assert call in function.trace(*arrays).lower(lowering_platforms=(platform,)).as_text()


def test_unscale_lowers_for_a_tpu():
    grads = [jnp.ones(200_000, dtype) for dtype in (jnp.float32, jnp.bfloat16, jnp.float16)]
    traced = unscale.trace(grads, grads, jnp.float32(2), jnp.float32(4), interpret=False)
    assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_under_shard_map(mesh):
    @jax.shard_map(mesh=mesh, in_specs=(P("x"), P()), out_specs=P("x"))
    def run(x, w):
        return ops.unscale(ops.dot(x, w, "blockwise", backend="pallas"), 4.0, backend="pallas")[0]

    x, w = normal(0, 6, 200), normal(1, 200, 9)
    assert relative_error(jax.jit(run)(x, w), ops.dot(x, w, "blockwise", backend="portable") / 4) < 1e-6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.quantize(x, "e4m3", backend="pallas"), "has unscale and matmul_nt, not quantize"),
        (lambda x: ops.dot(x, x, "mxfp8", backend="pallas"), r"no tiles of \(1, 32\)"),
    ],
)
def test_what_it_cannot_serve(call, message):
    with pytest.raises(RuntimeError, match=message):
        call(jnp.ones((2, 2)))
