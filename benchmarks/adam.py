"""The fused Adam: unscale, clip and step."""

import logging
import statistics
from typing import Any

import jax.numpy as jnp
import optax
import torch

import fpmix
import fpmix_torch
from benchmarks import workloads
from benchmarks.race import heading, race, report
from benchmarks.scaling import fpmix_step, jax_inputs, jmp_step
from benchmarks.torch_steps import safe_step, weights

SHAPES = workloads.transformer()


def in_jax() -> None:
    params, grads = jax_inputs(SHAPES)
    steps: dict[str, Any] = {"jmp + optax": jmp_step(params, grads)}
    for level, dtype in (("O0", jnp.float32), ("O3", jnp.bfloat16)):
        tx = optax.chain(fpmix.dynamic_scale(max_norm=1.0), fpmix.adamw(3e-4, opt_level=level))
        steps[level] = fpmix_step(tx, *optax.tree.cast((params, grads), dtype))
    times = race(steps)
    report("JAX O0", times, "jmp + optax", 5, ours="O0")
    report("JAX O3", times, "jmp + optax", ours="O3")


def in_torch() -> None:
    steps = {
        "O0": safe_step(fpmix_torch.AdamW(weights(SHAPES), max_norm=1.0), fpmix_torch.GradScaler(), clips=False),
        "scaler + clip + fused AdamW": safe_step(
            torch.optim.AdamW(weights(SHAPES), fused=True), torch.amp.GradScaler("cpu"), True
        ),
        "scaler + clip + default AdamW": safe_step(
            torch.optim.AdamW(weights(SHAPES)), torch.amp.GradScaler("cpu"), True
        ),
    }
    times = race({name: step for name, (step, _) in steps.items()}, prepare=lambda name: steps[name][1]())
    report("torch O0", times, "scaler + clip + fused AdamW", 1.6, ours="O0")
    report("torch O0", times, "scaler + clip + default AdamW", 3, ours="O0")


def low_bit() -> None:
    logging.getLogger("torchao").setLevel(logging.ERROR)
    import bitsandbytes
    import torchao.optim

    ours = {
        level: fpmix_torch.AdamW(weights(SHAPES, torch.bfloat16), opt_level=level).step for level in ("O1", "O2", "O3")
    }
    peers = {
        "bitsandbytes AdamW8bit": bitsandbytes.optim.AdamW8bit(weights(SHAPES, torch.bfloat16)).step,
        "torchao AdamW8bit": torchao.optim.AdamW8bit(weights(SHAPES, torch.bfloat16), bf16_stochastic_round=True).step,
    }
    times = race(ours | peers, 7)
    fastest = min(peers, key=lambda name: statistics.median(times[name]))
    for level in ours:
        report(f"torch {level}, the step alone", times, fastest, 10 if level == "O3" else None, ours=level)


def main() -> None:
    heading("Unscale, clip and AdamW, on 29M parameters")
    in_jax()
    in_torch()
    low_bit()
