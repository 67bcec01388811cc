"""Loss scaling: the fused unscale, and the whole safe step."""

from typing import Any

import jax
import jax.numpy as jnp
import jmp
import optax
import torch

import fpmix
import fpmix_torch
from benchmarks import workloads
from benchmarks.race import Donating, heading, race, report

SCALE = 2.0**16


def fpmix_step(tx: Any, params: Any, grads: Any) -> Donating:
    def step(state: Any, grads: Any) -> Any:
        return fpmix.apply_gradients(tx, grads, state[1], state[0])

    return Donating(step, (params, tx.init(params)), grads)


def jmp_step(params: Any, grads: Any) -> Donating:
    """The safe step as jmp's README writes it."""
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4))

    def step(state: Any, grads: Any) -> Any:
        # The scale travels as its two arrays: jmp's class cannot pass through jit's lowering.
        params, opt_state, arrays = state
        scale = jmp.DynamicLossScale(*arrays)
        grads = scale.unscale(grads)
        finite = jmp.all_finite(grads)
        updates, new_state = tx.update(grads, opt_state, params)
        new = optax.apply_updates(params, updates), new_state
        scale = scale.adjust(finite)
        return *jmp.select_tree(finite, new, (params, opt_state)), (scale.loss_scale, scale.counter)

    return Donating(step, (params, tx.init(params), (jnp.float32(SCALE), jnp.int32(0))), grads)


def jax_inputs(shapes: workloads.Shapes) -> tuple[Any, Any]:
    return jax.device_put((workloads.arrays(shapes, 0), workloads.arrays(shapes, 1, SCALE)))


def safe_step(label: str, shapes: workloads.Shapes, rounds: int, headline: bool = False) -> list[str]:
    params, grads = jax_inputs(shapes)
    steps = {"fpmix": fpmix_step(optax.chain(fpmix.dynamic_scale(max_norm=1.0), optax.adamw(3e-4)), params, grads)}
    if len(shapes) <= 100:
        steps[peer := "jmp + optax"] = jmp_step(params, grads)
    else:
        # jmp's step takes minutes to compile with a few hundred tensors.
        steps[peer := "optax.adamw alone"] = fpmix_step(optax.adamw(3e-4), params, grads)
    if headline:
        chain = optax.chain(fpmix.dynamic_scale(), optax.clip_by_global_norm(1.0), optax.adamw(3e-4))
        steps["optax's clip"] = fpmix_step(chain, params, grads)
    size = sum(p.nbytes for p in params)
    del params
    times = race(dict(steps), rounds)
    report(f"JAX safe AdamW step, {label}", times, peer, 3 if headline else None)
    if headline:
        report("  with optax.clip_by_global_norm", times, peer, ours="optax's clip")
    return [
        f"{label + ', ' + name:<44}{step.compile_seconds:>9.1f} s{step.temporary_bytes / size:>12.3f}"
        for name, step in steps.items()
    ]


def jax_unscale(label: str, shapes: workloads.Shapes, target: float | None) -> None:
    def ours(state: Any, scale: Any) -> Any:
        return fpmix.ops.unscale(state[0], scale)

    def theirs(state: Any, scale: Any) -> Any:
        grads = jmp.DynamicLossScale(scale).unscale(state[0])
        return grads, jmp.all_finite(grads)

    # A scale of 1, unknown to the compiler, keeps the values the same from run to run.
    state, scale = (jax.device_put(workloads.arrays(shapes, 1)),), jnp.float32(1)
    contestants = {}
    for name, step in {"fpmix": ours, "jmp, no norm": theirs}.items():
        contestants[name] = Donating(step, (*state, *jax.jit(step)(state, scale)[1:]), scale)
    report(f"JAX unscale, {label}", race(dict(contestants)), "jmp, no norm", target)


def torch_unscale(label: str, shapes: workloads.Shapes, target: float | None) -> None:
    grads = [torch.tensor(x) for x in workloads.arrays(shapes, 1)]
    # Not 1, for which torch skips the multiply; near enough that the values stay in range.
    scale, found_inf = torch.tensor(1.001), torch.zeros(())
    inverse = 1 / scale
    contestants = {
        "fpmix": lambda: fpmix_torch.ops.unscale_(grads, scale),
        "torch's foreach, no norm": lambda: torch._amp_foreach_non_finite_check_and_unscale_(grads, found_inf, inverse),
    }
    report(f"torch unscale_, {label}", race(contestants, 41), "torch's foreach, no norm", target)


def main() -> None:
    heading("Loss scaling")
    costs = safe_step("29M", workloads.transformer(), 21, headline=True)
    jax_unscale("29M", workloads.transformer(), 2.5)
    torch_unscale("29M", workloads.transformer(), 0.95)
    others = {"290M": workloads.transformer(1620), "200 tiny": workloads.TINY[:200], "2,000 tiny": workloads.TINY}
    for label, shapes in others.items():
        costs += safe_step(label, shapes, 5)
        torch_unscale(label, shapes, 1 if shapes is workloads.TINY else None)
    print(f"\n{'JAX safe AdamW step':<44}{'compile':>11}  temporaries / parameters", *costs, sep="\n")
