"""What an audit of the demo's model costs, in float32 training steps."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
import torch

import fpmix
import fpmix_torch
from benchmarks.race import heading, race, report
from examples.demo import in_flax, in_torch
from examples.demo.task import Task

TARGETS = ("fp16", "fp8")


def in_pytorch(batch: np.ndarray) -> None:
    model, loss = in_torch.Transformer(), functools.partial(in_torch.loss_of, batch=batch)
    optimizer = torch.optim.AdamW(model.parameters())

    def ten_steps() -> None:
        for _ in range(10):
            optimizer.zero_grad(), loss(model).backward(), optimizer.step()

    times = race(
        {x: functools.partial(fpmix_torch.audit, model, loss, x) for x in TARGETS} | {"10 steps": ten_steps}, 5
    )
    for target in TARGETS:
        report(f"torch, {target}", times, "10 steps", 1, ours=target)


def in_jax(batch: np.ndarray) -> None:
    """An audit compiles at each call, so both sides count their compilation."""
    loss, tx = functools.partial(in_flax.loss_of, in_flax.Transformer()), optax.adamw(1e-3)
    params = in_flax.Transformer().init(jax.random.key(0), batch[:, :-1])

    def ten_steps() -> None:
        step = jax.jit(lambda params, state, x: fpmix.apply_gradients(tx, jax.grad(loss)(params, x), state, params))
        run = params, tx.init(params)
        for _ in range(10):
            run = jax.block_until_ready(step(*run, batch))

    def seconds(job: Callable[[], Any]) -> list[float]:
        jax.clear_caches()
        start = time.perf_counter()
        job()
        return [time.perf_counter() - start]

    times = {x: seconds(functools.partial(fpmix.audit, loss, params, batch, target=x)) for x in TARGETS}
    times["10 steps"] = seconds(ten_steps)
    for target in TARGETS:
        report(f"JAX, {target}, {len(batch)} rows, with compilation", times, "10 steps", 1, ours=target)


def main() -> None:
    heading("An audit of the demo's model")
    task = Task.of(None, 1)
    in_pytorch(next(task.batches()))
    for rows in (16, 512):
        in_jax(task.held_out[:rows])
