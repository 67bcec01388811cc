"""torch on one device, as the self-test drives it."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fpmix_kernels.backends.selection import Work
from fpmix_kernels.formats import QTensor, dtype_name, has_scales_along_rows
from fpmix_kernels.known_answers.case import Arrays, Case, Probe
from fpmix_kernels.moments import GradientCheck, Item
from fpmix_torch import ops
from fpmix_torch._ops import adam, fp8, scaling


def probe(device: torch.device) -> Probe:
    run, dtype = functools.partial(_run, device), functools.partial(getattr, torch)
    return Probe(ops, run, dtype, scaling.measure, _product, _adam, _unscale_into, _measure_fp8, has_float64=True)


def _run(device: torch.device, cases: Sequence[Case]) -> list[Arrays]:
    results = []
    with _syncs_allowed():
        for case in cases:
            outputs = case.call({name: _to_torch(x, device) for name, x in case.inputs.items()})
            results.append({name: _to_numpy(x) for name, x in outputs.items()})
    return results


@contextlib.contextmanager
def _syncs_allowed() -> Iterator[None]:
    """The test must read its results. torch has this mode only for the whole process."""
    mode = torch.cuda.get_sync_debug_mode() if torch.cuda.is_initialized() else 0
    with contextlib.ExitStack() as undo:
        if mode:
            torch.cuda.set_sync_debug_mode(0)
            undo.callback(torch.cuda.set_sync_debug_mode, mode)
        yield


# Arrays cross as integers, because torch does not know NumPy's bfloat16 and FP8 types.


def _to_torch(x: np.ndarray, device: torch.device) -> Tensor:
    return torch.tensor(x.view(f"int{8 * x.itemsize}"), device=device).view(getattr(torch, x.dtype.name))


def _to_numpy(x: Tensor) -> np.ndarray:
    return x.view(getattr(torch, f"int{8 * x.itemsize}")).cpu().numpy().view(dtype_name(x.dtype))


def _product(work: Work, a: Tensor, b: Tensor, backend: str) -> list[Tensor]:
    casts = "portable" if backend == "pallas" else backend
    operands = list(zip((a, b), work.formats, work.blocks, strict=True))
    routes = [[ops.quantize(x, format, block=block, backend=casts) for x, format, block in operands]]
    if backend == "native" and any(map(has_scales_along_rows, work.blocks)):
        # A layer's casts lay their scales out for cuBLASLt themselves, both straight and transposed.
        cast = fp8.Kernels(backend, in_a_layer=True).quantize
        routes.append([cast(x, format, block, True, False)[0] for x, format, block in operands])
        routes.append([cast(x.T.contiguous(), format, block, False, True)[1] for x, format, block in operands])
    multiply, dtype = fp8.Kernels(backend).matmul_nt, getattr(torch, work.dtype)
    return [multiply(left, right, dtype, work.fast_accumulation) for left, right in routes]


def _adam(items: Sequence[Item], verdict: GradientCheck, seed: int, backend: str) -> Any:
    adam.step_(items, verdict, seed, backend)
    return [(item.weight, item.moments) for item in items]


def _unscale_into(out: list[Tensor], grads: list[Tensor], scale: float, backend: str) -> tuple[Tensor, Tensor]:
    return ops.unscale_(grads, scale, out=out, backend=backend)[1:]


def _measure_fp8(tensors: list[QTensor], scale: float, backend: str) -> tuple[Tensor, Tensor]:
    return scaling.merge(fp8.measure(tensors, scale, backend))
