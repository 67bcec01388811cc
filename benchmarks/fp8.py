"""FP8: quantise, the GEMM, and a linear layer."""

import copy
import logging
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch

import fpmix
import fpmix_torch
from benchmarks import workloads
from benchmarks.race import heading, race, report

E4M3 = 448.0


def jitted(function: Callable[..., Any], *arrays: Any) -> Callable[[], Any]:
    compiled, arrays = jax.jit(function), jax.device_put(arrays)
    return lambda: jax.block_until_ready(compiled(*arrays))


def quantize() -> None:
    def in_jax(x: jax.Array) -> Any:
        scale = jnp.abs(x).max() / E4M3
        return jnp.clip(x / scale, -E4M3, E4M3).astype(jnp.float8_e4m3fn), scale

    def in_torch(x: torch.Tensor) -> Any:
        scale = x.abs().max() / E4M3
        return (x / scale).clamp(-E4M3, E4M3).to(torch.float8_e4m3fn), scale

    (x,) = workloads.arrays([(4096, 4096)], 0)
    tensor, compiled = torch.tensor(x), torch.compile(in_torch)
    times = race({"fpmix": jitted(lambda x: fpmix.ops.quantize(x, "e4m3"), x), "jitted XLA": jitted(in_jax, x)})
    report("JAX quantise 4096x4096", times, "jitted XLA", 2)
    times = race(
        {
            "fpmix": lambda: fpmix_torch.ops.quantize(tensor, "e4m3"),
            "torch.compile": lambda: compiled(tensor),
            "eager torch": lambda: in_torch(tensor),
        }
    )
    report("torch quantise 4096x4096", times, "torch.compile", 3)
    report("torch quantise 4096x4096", times, "eager torch", 10)


def gemm(m: int, n: int, k: int, targets: dict[str, float], rounds: int = 21) -> None:
    """`targets` are against the fastest "float32" peer, the fastest "FP8" one, or "_scaled_mm"."""
    arrays = workloads.arrays([(m, k), (n, k)], 0)
    in_jax = [fpmix.ops.quantize(x, "e4m3") for x in arrays]
    x, w = map(torch.tensor, arrays)
    a, b = (fpmix_torch.ops.quantize(t, "e4m3") for t in (x, w))

    def xla_fp8(a: Any, b: Any) -> jax.Array:
        return jnp.einsum("mk,nk->mn", a.data, b.data, preferred_element_type=jnp.float32) * (a.scale * b.scale)

    def scaled_mm() -> torch.Tensor:
        return torch._scaled_mm(a.data, b.data.T, a.scale, b.scale, out_dtype=torch.float32)

    peers = {
        "float32": {"XLA float32": jitted(lambda x, w: x @ w.T, *arrays), "torch float32": lambda: x @ w.T},
        "FP8": {"XLA FP8": jitted(xla_fp8, *in_jax), "torch._scaled_mm": scaled_mm},
        "_scaled_mm": {"torch._scaled_mm": scaled_mm},
    }
    ours = {"JAX": jitted(fpmix.ops.matmul_nt, *in_jax), "torch": lambda: fpmix_torch.ops.matmul_nt(a, b)}
    times = race(ours | {name: peer for kind in targets for name, peer in peers[kind].items()}, rounds)
    for kind, target in targets.items():
        fastest = min(peers[kind], key=lambda name: statistics.median(times[name]))
        for framework in ours:
            report(f"{framework} GEMM {m}x{n}x{k}", times, fastest, target, ours=framework)


def linear() -> None:
    logging.getLogger("torchao").setLevel(logging.ERROR)
    from torchao.float8 import convert_to_float8_training

    plain = torch.nn.Sequential(torch.nn.Linear(1024, 1024))
    x, dy = torch.randn(1024, 1024, requires_grad=True), torch.randn(1024, 1024)

    def step(model: torch.nn.Module) -> Callable[[], Any]:
        return lambda: torch.autograd.grad(model(x), [x, *model.parameters()], dy)

    ours = {name: step(fpmix_torch.Linear(1024, 1024, recipe=name)) for name in workloads.RECIPES}
    peers = {"torchao float8": step(convert_to_float8_training(copy.deepcopy(plain))), "torch float32": step(plain)}
    times = race(ours | peers, 7)
    report("Linear 1024x1024, forward and backward", times, "torchao float8", 1.5, ours="tensorwise")
    for name in ours:
        report(f"  {name}", times, "torch float32", ours=name)


def main() -> None:
    heading("FP8")
    quantize()
    gemm(2048, 2048, 2048, {"float32": 0.9})
    gemm(1024, 1024, 1024, {"_scaled_mm": 1.3}, rounds=5)
    gemm(8, 4096, 4096, {"FP8": 6, "float32": 1}, rounds=11)
    linear()
