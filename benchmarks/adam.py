"""The fused Adam: unscale, clip and step."""

import logging
import statistics
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
import torch

import fpmix
import fpmix_torch
from benchmarks import workloads
from benchmarks.race import heading, race, report
from benchmarks.scaling import SCALE, fpmix_step, jax_inputs, jmp_step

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


def weights(dtype: torch.dtype = torch.float32) -> list[torch.nn.Parameter]:
    params = [torch.nn.Parameter(torch.tensor(x, dtype=dtype)) for x in workloads.arrays(SHAPES, 0)]
    for weight, grad in zip(params, workloads.arrays(SHAPES, 1), strict=True):
        weight.grad = torch.tensor(grad, dtype=dtype)
    return params


def safe_step(optimizer: Any, scaler: Any, clips: bool) -> tuple[Callable[[], None], Callable[[], None]]:
    """The step, and what gives it fresh scaled gradients: the peers overwrite theirs."""
    params = optimizer.param_groups[0]["params"]
    fresh = [weight.grad * SCALE for weight in params]
    scaler.scale(torch.ones(()))

    def step() -> None:
        if clips:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(params, 1.0)
        scaler.step(optimizer)
        scaler.update()

    return step, lambda: torch._foreach_copy_([weight.grad for weight in params], fresh)


def in_torch() -> None:
    steps = {
        "O0": safe_step(fpmix_torch.AdamW(weights(), max_norm=1.0), fpmix_torch.GradScaler(), clips=False),
        "scaler + clip + fused AdamW": safe_step(
            torch.optim.AdamW(weights(), fused=True), torch.amp.GradScaler("cpu"), True
        ),
        "scaler + clip + default AdamW": safe_step(torch.optim.AdamW(weights()), torch.amp.GradScaler("cpu"), True),
    }
    times = race({name: step for name, (step, _) in steps.items()}, prepare=lambda name: steps[name][1]())
    report("torch O0", times, "scaler + clip + fused AdamW", 1.6, ours="O0")
    report("torch O0", times, "scaler + clip + default AdamW", 3, ours="O0")


def low_bit() -> None:
    logging.getLogger("torchao").setLevel(logging.ERROR)
    import bitsandbytes
    import torchao.optim

    ours = {level: fpmix_torch.AdamW(weights(torch.bfloat16), opt_level=level).step for level in ("O1", "O2", "O3")}
    peers = {
        "bitsandbytes AdamW8bit": bitsandbytes.optim.AdamW8bit(weights(torch.bfloat16)).step,
        "torchao AdamW8bit": torchao.optim.AdamW8bit(weights(torch.bfloat16), bf16_stochastic_round=True).step,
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
