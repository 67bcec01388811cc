"""The planner's speed and accuracy, the collectives' error, and Adam under a sharded jit."""

import functools
import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import optax
import torch

import fpmix
import fpmix_torch
from benchmarks import workloads
from benchmarks.race import Donating, heading, race, report
from examples.demo import in_flax, in_torch
from examples.demo.cpu_products import QuickHalfProducts
from examples.demo.task import BATCH, CONTEXT
from fpmix_torch._distributed.peak import Peak

TOKENS = np.zeros((BATCH, CONTEXT), np.int32)


def seventy_billion() -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    start = time.perf_counter()
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=64, num_key_value_heads=8, use_cache=False))
    model.activation_checkpointing_enable()
    plan = fpmix_torch.plan(model, torch.zeros(1, 4096, dtype=int), memory_budget=80e9, world_size=64, opt_level="O3")
    # Not getrusage, whose peak starts at the parent's.
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e9
    seconds = time.perf_counter() - start
    verdict = "met" if seconds < 60 and peak < 2 else "MISSED"
    print(f"\nPlanning {model.num_parameters() / 1e9:.1f}B parameters for 64 devices: {seconds:.0f} s, {peak:.2f} GB")
    print(f"60 s and 2 GB {verdict}", *repr(plan).splitlines()[-4:], sep="\n")


def activations() -> None:
    print(f"\n{'The demo, activations in MiB':<32}{'predicted':>10}{'peak':>10}{'error':>8}")

    def row(name: str, plan: fpmix.Plan, peak: int) -> None:
        predicted = plan.memory["activations"]
        print(f"{name:<32}{predicted / 2**20:>10.1f}{peak / 2**20:>10.1f}{predicted / peak - 1:>+8.0%}")

    for policy in ("fp32", "bf16", "fp8"):
        model, tokens = fpmix_torch.wrap(in_torch.Transformer(), policy), torch.tensor(TOKENS).long()
        for p in model.parameters():
            p.grad = torch.zeros_like(p)
        with QuickHalfProducts(), Peak([x for p in model.parameters() for x in (p, p.grad)]) as watch:
            in_torch.loss_of(model, np.pad(TOKENS, [(0, 0), (0, 1)])).backward()
        row(f"torch {policy}", fpmix_torch.plan(model, tokens, memory_budget=1e9, world_size=1), watch.bytes)
    for policy in ("fp32", "bf16", "fp8"):
        module = fpmix.wrap(in_flax.Transformer(), policy)
        params = jax.eval_shape(module.init, jax.random.key(0), TOKENS)
        step = jax.jit(jax.grad(functools.partial(in_flax.loss_of, module))).lower(
            params, np.pad(TOKENS, [(0, 0), (0, 1)])
        )
        peak = step.compile().memory_analysis().temp_size_in_bytes
        row(f"JAX {policy}", fpmix.plan(module, TOKENS, memory_budget=1e9, world_size=1), peak)


def errors() -> None:
    print("\nall_reduce: relative error, against a target of 4%")
    rng, reduce = np.random.default_rng(0), functools.partial(fpmix.collectives.all_reduce, axis_name="x")
    for count in (8, 64):
        noise = rng.standard_normal((count, 2**16), np.float32)
        for name, xs in (("independent", noise), ("near-identical", noise[0] + noise[::-1] / 100)):
            error = jax.jit(jax.vmap(reduce, axis_name="x"))(xs)[0] - xs.sum(0)
            print(f"{count} ranks, {name}: {np.linalg.norm(error) / np.linalg.norm(xs.sum(0)):.2%}")


def sharded_adam() -> None:
    heading("Unscale, clip and AdamW on 29M parameters, under a jit over two CPU devices")
    rows = jax.NamedSharding(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P("x"))
    params, grads = (jax.device_put(workloads.arrays(workloads.transformer(), seed), rows) for seed in (0, 1))
    steps = {}
    for name, optimizer in (("fpmix", fpmix.adamw), ("portable", fpmix.adamw), ("optax.adamw", optax.adamw)):
        os.environ["FPMIX_BACKEND"] = "" if name == "fpmix" else "portable"
        tx = optax.chain(fpmix.dynamic_scale(max_norm=1.0), optimizer(3e-4))
        steps[name] = Donating(
            lambda x, g, tx=tx: fpmix.apply_gradients(tx, g, x[1], x[0]), (params, tx.init(params)), grads
        )
    times = race(steps)
    for peer in ("portable", "optax.adamw"):
        report("native on each shard", times, peer)


def main() -> None:
    errors()
    activations()
    # One needs its own peak memory, and the other its own devices.
    for part, devices in ((seventy_billion, "1"), (sharded_adam, "2")):
        sys.stdout.flush()
        code = f"from benchmarks import sharding; sharding.{part.__name__}()"
        subprocess.run([sys.executable, "-c", code], env=os.environ | {"JAX_NUM_CPU_DEVICES": devices}, check=True)
