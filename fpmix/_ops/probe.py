"""JAX on one device, as the self-test drives it."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from fpmix import ops
from fpmix._ops import adam, fp8, scaling
from fpmix_kernels.backends.selection import Work, request_for
from fpmix_kernels.known_answers.case import Arrays, Case, Probe
from fpmix_kernels.moments import GradientCheck, Item


def probe(device: Any) -> Probe:
    return Probe(ops, functools.partial(_run, device), jnp.dtype, scaling.measure, _product, _adam)


def _run(device: Any, cases: Sequence[Case]) -> list[Arrays]:
    """All the cases make one program, and so cost one compilation."""

    @jax.jit
    def fpmix_self_test(inputs: list[Arrays]) -> list[Arrays]:
        return [case.call(arrays) for case, arrays in zip(cases, inputs, strict=True)]

    with _plain_settings(device):
        return jax.device_get(fpmix_self_test(jax.device_put([case.inputs for case in cases], device)))


@contextlib.contextmanager
def _plain_settings(device: Any) -> Iterator[None]:
    """Overrides, for this thread alone, whatever the user has set that would stop the cases or change them."""
    with (
        jax.set_mesh(None),
        jax.default_device(device),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
        jax.disable_jit(False),
        jax.no_tracing(False),
        jax.enable_x64(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.check_tracer_leaks(False),
    ):
        yield


def _product(work: Work, a: jax.Array, b: jax.Array, backend: str) -> list[jax.Array]:
    casts = "portable" if backend == "pallas" else backend
    left, right = (
        ops.quantize(x, format, block=block, backend=casts)
        for x, format, block in zip((a, b), work.formats, work.blocks, strict=True)
    )
    return [fp8.Kernels(request_for(backend)).matmul_nt(left, right, jnp.dtype(work.dtype), work.fast_accumulation)]


def _adam(items: Sequence[Item], verdict: GradientCheck, seed: int, backend: str) -> Any:
    return adam.step(items, verdict, jnp.int32(seed), backend)
