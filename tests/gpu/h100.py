"""H100s that XLA can compile for, though they are not there. Import this before JAX makes any array."""

import functools
import os
import re
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AxisType, NamedSharding

from support import run

NVCC = shutil.which("nvcc") or sys.exit("make gpu-static needs nvcc on PATH.")
# What is on PATH may be a script, so nvcc itself says where it lives.
SETUP = run(NVCC, "--dryrun", "-c", "any.cu").stdout
TOOLKIT, HEADERS = (Path(re.search(pattern, SETUP)[1]).resolve() for pattern in (r"TOP=(.*)", r'INCLUDES="-I(.*?)"'))
os.environ["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={TOOLKIT}"

# An H100 SXM, as XLA's GpuTargetConfigProto. Without the two versions, XLA makes no command buffers.
CONFIG = """
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 13 minor: 0 }  dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0"  runtime_version: "13.0.0"
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  l2_cache_size: 52428800  device_memory_size: 85000000000  memory_bandwidth: 3350000000000
}
"""

# The machine code is never run, and XLA's fusions are settled before it is made.
QUICKLY = {"xla_gpu_disable_gpuasm_optimizations": True, "xla_backend_optimization_level": 0}


@functools.cache
def _devices():
    return topologies.get_topology_desc("h100", "cuda", target_config=CONFIG, topology="1x1x2").devices


def h100s(count, axis_type=AxisType.Auto):
    """A mesh whose one axis is named "data"."""
    return jax.sharding.Mesh(np.array(_devices()[:count]), ("data",), axis_types=(axis_type,))


def compiled(function, mesh, specs, *arguments, results=None, compiler_options=QUICKLY, **options):
    """`specs` and `results` are trees of `PartitionSpec`s, for the arguments and the function's results."""
    inputs, outputs = (jax.tree.map(lambda spec: NamedSharding(mesh, spec), tree) for tree in (specs, results))
    if mesh.explicit_axes:
        # An explicit mesh's shardings are part of the arrays' types.
        arguments = jax.tree.map(lambda x, sharding: x.update(sharding=sharding), arguments, inputs)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced = jax.jit(function, in_shardings=inputs, out_shardings=outputs, **options).trace(*arguments)
        return traced.lower(lowering_platforms=("cuda",)).compile(compiler_options)
