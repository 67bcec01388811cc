"""Trains at O3 on all of JAX's devices. For several processes, start each with --processes N --rank I."""

import argparse
import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import linen as nn
from jax.sharding import NamedSharding, PartitionSpec

import fpmix

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--checkpoint", type=Path, help="a folder to save in, and to resume from")
parser.add_argument("--processes", type=int, default=1)
parser.add_argument("--rank", type=int, default=0)
parser.add_argument("--coordinator", default="127.0.0.1:29400", help="rank 0's address (default: %(default)s)")
options = parser.parse_args()
if options.processes > 1:
    jax.distributed.initialize(
        options.coordinator,
        options.processes,
        options.rank,
        coordinator_bind_address=options.coordinator,
        cluster_detection_method="deactivate",
    )

model = fpmix.wrap(nn.Sequential([nn.Dense(256), nn.gelu, nn.Dense(256), nn.gelu, nn.Dense(64)]), "fp8")
example = np.zeros((32, 64), np.float32)
plan = fpmix.plan(model, example, memory_budget=2**30, world_size=jax.device_count(), opt_level="O3")
sharded = fpmix.shard(model, plan)
params = jax.jit(lambda: sharded.place(model.init(jax.random.key(0), example)))()
tx = sharded.optimizer(fpmix.adamw(3e-3, opt_level="O3", max_norm=1.0))
run = {"params": params, "opt_state": tx.init(params), "done": 0}
if options.rank == 0:
    print(plan)


@functools.partial(jax.jit, donate_argnums=(0, 1))
def step(params: Any, opt_state: Any, x: jax.Array, y: jax.Array) -> tuple[Any, Any, jax.Array]:
    loss, grads = jax.value_and_grad(lambda p: ((sharded(p, x) - y) ** 2).mean())(params)
    return *fpmix.apply_gradients(tx, grads, opt_state, params), loss


if options.checkpoint and (options.checkpoint / "fpmix.json").exists():
    run = fpmix.load(options.checkpoint, **run)
teacher, by_row = np.random.default_rng(0).normal(size=(64, 64)) / 8, NamedSharding(sharded.mesh, PartitionSpec("data"))
for number in range(run["done"], 60):
    # Each process makes only its own rows of the batch.
    x = np.random.default_rng((number, options.rank)).normal(size=(len(example) * jax.local_device_count(), 64))
    batch = [jax.make_array_from_process_local_data(by_row, np.float32(a)) for a in (x, np.tanh(x @ teacher))]
    run["params"], run["opt_state"], loss = step(run["params"], run["opt_state"], *batch)
    run["done"] = number + 1
    if run["done"] % 30 == 0 and options.checkpoint:
        fpmix.save(options.checkpoint, **run)
    if number % 10 == 0 and options.rank == 0:
        print(f"step {number}: loss {float(loss):.4f}")
