"""Compares a back end with the portable one on a small case, before its first use on an accelerator."""

import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from fpmix_kernels import abi, formats, moments
from fpmix_kernels.backend import Obstacle, Work
from fpmix_kernels.scale_rule import ScaleRule, initial_state


class Probe(NamedTuple):
    """One framework on one device."""

    ops: Any
    array: Callable[[np.ndarray], Any]
    values: Callable[[Any], np.ndarray]
    """An array's values as float32, on the host."""
    dtype: Callable[[str], Any]
    adam: Callable[[moments.Item, moments.Verdict, str], Any]
    """The weight after one step on a back end."""


_findings: dict[Hashable, Obstacle | None] = {}
_testing = threading.local()


def is_due(device: Hashable, backend: str, work: Work) -> bool:
    return not getattr(_testing, "now", False) and (device, backend, work) not in _findings


def trial(device: Hashable, make_probe: Callable[[], Probe], backend: str, work: Work) -> Obstacle | None:
    """What keeps `backend` from this work on this device, if anything. Each test runs once."""
    if is_due(device, backend, work):
        # A new thread is outside the caller's traces, modes and meshes.
        with ThreadPoolExecutor(1) as pool:
            _findings[device, backend, work] = pool.submit(lambda: run(make_probe(), backend, work)).result()
    return _findings.get((device, backend, work))


def run(probe: Probe, backend: str, work: Work) -> Obstacle | None:
    _testing.now = True
    try:
        results = [
            [(probe.values(x), tolerance) for x, tolerance in _CASES[work.operation](probe, work, name)]
            for name in (backend, "portable")
        ]
    except Exception as error:  # Whatever a driver, a compiler or a library raises means the same here.
        reason = (str(error).strip() or repr(error)).splitlines()[0].rpartition("refused the call: ")[2]
        if _UNSUPPORTED in reason:
            return Obstacle(reason[reason.index(_UNSUPPORTED) :])
        return Obstacle(f"its {work.operation} fails: {reason}", is_fault=True)
    finally:
        _testing.now = False
    for (actual, tolerance), (expected, _) in zip(*results, strict=True):
        most = tolerance * np.nanmax(np.abs(expected), initial=0) if tolerance else 0
        if actual.shape != expected.shape or not np.allclose(actual, expected, 0, most, equal_nan=True):
            return Obstacle(f"its {work.operation} gives wrong results in the self-test", is_fault=True)
    return None


_UNSUPPORTED = "cuBLASLt has no FP8 product"
# Each array, with the error that it may have relative to its largest value.
Results = Iterator[tuple[Any, float]]


def _uneven(seed: int, rows: int, columns: int) -> np.ndarray:
    """Neighbouring tiles differ in size, so that a misplaced scale shows."""
    rng = np.random.default_rng(seed)
    sizes = (
        rng.integers(3, size=(rows, 1))
        + np.arange(rows)[:, None] // 128
        + np.arange(columns) // 32 % 3
        + np.arange(columns) // 128
    )
    return np.ldexp(rng.standard_normal((rows, columns)), sizes).astype(np.float32)


def _unscale(probe: Probe, _: Work, backend: str) -> Results:
    grads = [_uneven(0, 37, 201).astype(np.float16), _uneven(1, 1, 5)]
    for poison in (0, np.inf):
        grads[1][0, 3] = poison
        arrays, found_inf, norm = probe.ops.unscale(list(map(probe.array, grads)), 4.0, backend=backend)
        yield from ((x, 0) for x in (*arrays, found_inf))
        if not poison:
            yield norm, 1e-5


def _update_scale(probe: Probe, _: Work, backend: str) -> Results:
    rule = ScaleRule(growth_interval=1)
    state = initial_state(rule)._replace(loss_scale=probe.array(np.array(8, np.float32)))
    for found_inf in (True, False, False):
        state = probe.ops.update_scale(state, found_inf, rule, backend=backend)
        yield from ((x, 0) for x in state)


def _casts(probe: Probe, _: Work, backend: str) -> Results:
    x = probe.array(_uneven(2, 131, 176))
    for block, format in ((None, "e5m2"), ((1, 32), "e4m3")):
        for q in probe.ops.quantize(x, format, block=block, with_transpose=True, backend=backend):
            yield from ((y, 0) for y in (q.scale, probe.ops.dequantize(q, backend=backend)))


def _matmul_nt(probe: Probe, work: Work, backend: str) -> Results:
    a, b = (
        probe.ops.quantize(probe.array(_uneven(rows, rows, 700)), format, block=block, backend="portable")
        for rows, format, block in zip((135, 262), work.formats, work.blocks, strict=True)
    )
    # Small enough for a float16 result.
    a = formats.QTensor(a.data, a.scale * 2.0**-16, a.block)
    yield (
        probe.ops.matmul_nt(a, b, dtype=probe.dtype(work.dtype), backend=backend),
        1e-2 if work.dtype == "bfloat16" else 2e-3,
    )


def _adam(probe: Probe, _: Work, backend: str) -> Results:
    def filled(shape: Any, value: Any, dtype: str) -> Any:
        return probe.array(np.full(shape, value, dtype))

    shape, one = (5, 200), filled((), 1, "float32")
    settings = probe.array(np.array(moments.Settings(1, 0.1, 0.01, 1e-8, 0, 0.1), np.float32))
    for v_dtype in ("float32", "uint8"):
        state = moments.Moments(*(x and filled(x[0], 9, x[1]) for x in moments.layout(shape, v_dtype)))
        weight, grad = (probe.array(_uneven(seed, *shape)) for seed in (3, 4))
        item = moments.Item(weight, grad, state, settings, filled((), 2, "int32"), abi.DECOUPLED, 0)
        yield probe.adam(item, moments.Verdict(one, one, filled((), False, "bool"), one), backend), 1e-5


_CASES = {
    "unscale": _unscale,
    "update_scale": _update_scale,
    "quantize": _casts,
    "matmul_nt": _matmul_nt,
    "adam": _adam,
}
# Measuring is unscaling with nothing written.
_CASES["measure"] = _unscale
