"""`make gpu-static`: what NVIDIA's own library and XLA's GPU compiler can check with no GPU."""

import dataclasses
import functools
import os
import re
import shutil
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from jax.experimental import topologies
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import builds
import fpmix
from fpmix._ops import native
from support import run

NVCC = shutil.which("nvcc") or sys.exit("make gpu-static needs nvcc on PATH.")
# What is on PATH may be a script, so nvcc itself says where it lives.
SETUP = run(NVCC, "--dryrun", "-c", "any.cu").stdout
TOOLKIT, HEADERS = (Path(re.search(pattern, SETUP)[1]).resolve() for pattern in (r"TOP=(.*)", r'INCLUDES="-I(.*?)"'))
os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={TOOLKIT}"

# An H100 SXM, as XLA's GpuTargetConfigProto.
H100 = """
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info {
  cuda_compute_capability { major: 9 minor: 0 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  l2_cache_size: 52428800  device_memory_size: 85000000000  memory_bandwidth: 3350000000000
}
"""


def test_the_descriptors_that_cublaslt_itself_reads_back():
    import nvidia.cu13

    options = {"FPMIX_REAL_BLAS": next(iter(nvidia.cu13.__path__)), "FPMIX_CUDA_HEADERS": HEADERS}
    folder = builds.build("cublas", "emulated_test", **options)
    assert "libcublasLt" in run("ldd", folder / "libblas_double.so").stdout
    assert "tests passed" in run(folder / "emulated_test", folder / "libblas_double.so").stdout


@pytest.fixture
def h100s(monkeypatch):
    """Makes a mesh of H100s that can compile but not run. With no device, there is no self-test."""
    monkeypatch.setattr(native, "platform", lambda: "cuda")
    monkeypatch.setattr(native, "_trial", lambda *_: None)
    devices = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x2").devices
    return lambda count: jax.sharding.Mesh(np.array(devices[:count]), ("data",))


def compiled(function, mesh, specs, *arguments, **options):
    shardings = [NamedSharding(mesh, spec) for spec in specs]
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return jax.jit(function, in_shardings=shardings, **options).lower(*arguments).compile()


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise"])
@pytest.mark.parametrize("count", [1, 2])
def test_a_whole_fp8_step_compiles_with_our_calls_and_gathers_nothing(h100s, count, recipe):
    mesh, x = h100s(count), jax.ShapeDtypeStruct((512, 1024), jnp.float32)
    model = fpmix.wrap(nn.Sequential([nn.Dense(2048), nn.gelu, nn.Dense(1024)]), f"fp8:{recipe}")
    tx = optax.chain(fpmix.dynamic_scale(max_norm=1.0), fpmix.adamw(1e-3, opt_level="O3"))

    def step(params, state, x):
        def loss(params):
            local = jnp.square(model.apply(params, x)).mean()
            return jax.lax.pmean(local, "data") if count > 1 else local

        return fpmix.apply_gradients(tx, fpmix.value_and_grad(loss, state)(params)[1], state, params)

    specs, params = (P(), P(), P("data")), jax.eval_shape(model.init, jax.random.key(0), x)
    step = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=P()) if count > 1 else step
    program = compiled(step, mesh, specs, params, jax.eval_shape(tx.init, params), x, donate_argnums=(0, 1))
    text = program.as_text()
    calls = re.findall(r'custom_call_target="fpmix_(\w+)"', text)
    assert set(calls) == {"quantize", "matmul_nt", "unscale", "update_scale", "adam"} and calls.count("matmul_nt") == 5
    assert "all-gather" not in text and ("all-reduce" in text) == (count > 1)


@pytest.mark.parametrize("level", ["O0", "O3"])
def test_a_sharded_step_stays_within_its_plans_peak(h100s, level):
    mesh, x = h100s(2), jax.ShapeDtypeStruct((256, 2048), jnp.float32)
    model = nn.Sequential([layer for _ in range(24) for layer in (nn.Dense(2048, use_bias=False), jnp.tanh)])

    def measured_and_predicted(**settings):
        plan = fpmix.plan(model, x, memory_budget=1e12, world_size=2, opt_level=level, **settings)
        sharded = dataclasses.replace(fpmix.shard(model, plan), mesh=mesh)
        tx = sharded.optimizer(optax.chain(fpmix.dynamic_scale(), fpmix.adamw(1e-3, opt_level=level)))
        params = jax.eval_shape(lambda x: sharded.place(model.init(jax.random.key(0), x)), x)
        shapes, rows = jax.eval_shape(tx.init, params), NamedSharding(mesh, P("data"))
        state = jax.tree.map(lambda x: rows if x.ndim else NamedSharding(mesh, P()), shapes)

        def step(params, state, x):
            if plan.host_bytes:
                state = jax.tree.map(lambda x: jax.device_put(x, jax.memory.Space.Host) if x.ndim else x, state)
            return fpmix.apply_gradients(tx, jax.grad(lambda p: sharded(p, x).sum())(params), state, params)

        options = {"in_shardings": (rows, state, rows), "donate_argnums": (0,) if plan.host_bytes else (0, 1)}
        program = jax.jit(step, **options).lower(params, shapes, x).compile()
        # S(5) marks host memory.
        assert ("S(5)" in program.as_text()) == bool(plan.host_bytes)
        used = program.memory_analysis()
        return used.argument_size_in_bytes + used.temp_size_in_bytes, plan.peak_bytes

    for search in ("optimal", "min_waste"):
        measured, predicted = measured_and_predicted(search=search, cpu_offload=False)
        assert 0.7 * predicted < measured <= predicted
    # With no device, XLA takes every argument to be on the GPU. So this shows only that offloading compiles.
    measured_and_predicted(cpu_offload=True)


def test_the_portable_cast_is_not_optimised_away(h100s):
    def round_trip(x):
        return fpmix.ops.dequantize(fpmix.ops.quantize(x, "e4m3", backend="portable"), backend="portable")

    x = jax.ShapeDtypeStruct((256, 256), jnp.float32)
    assert "f8e4m3fn[256,256]" in compiled(round_trip, h100s(1), (P(),), x).as_text()


@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
def test_the_pallas_product_compiles(h100s, format):
    def product(a, b):
        quantize = functools.partial(fpmix.ops.quantize, block=(1, 128))
        return fpmix.ops.matmul_nt(quantize(a, format), quantize(b, "e4m3"), backend="pallas")

    x = jax.ShapeDtypeStruct((1024, 1024), jnp.bfloat16)
    assert "mosaic_gpu" in compiled(product, h100s(1), (P(), P()), x, x).as_text()
