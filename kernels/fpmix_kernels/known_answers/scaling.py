"""Cases for `unscale`, `measure` and `update_scale`."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

from fpmix_kernels.backends.entry import Work
from fpmix_kernels.formats import FORMATS, QTensor
from fpmix_kernels.known_answers import fp8_reference
from fpmix_kernels.known_answers.case import FLOATS, Answers, Arrays, Case, Harness, exactly, near, spoiled, uneven
from fpmix_kernels.scale_rule import STATE_DTYPES, ScalerState, ScaleRule

_WHOLE, _ODD = (32, 256), (23, 201)
_SCALE, _ADD_SCALE = 0.75, 12.0
# Of a value, relative to its terms; and of a norm.
_ERROR, _NORM_ERROR = 1e-6, 2e-5

T = TypeVar("T")


def unscale_cases(harness: Harness, _: Work) -> Iterator[Case]:
    everything = _of_every_type(harness.has_float64)
    for name, grads in _gradients(everything):
        yield _unscale(harness, name, grads, [])
    add_to = [uneven(9, x.shape, x.dtype) for x in everything]
    yield _unscale(harness, "with add_to", everything, add_to)
    yield _unscale(harness, "with inf in add_to", everything[:1], [spoiled(add_to[0], 77, np.inf)])
    if harness.unscale_into is not None:
        for dtype in FLOATS[:2]:
            yield _unscale_into(harness.unscale_into, everything[:2], dtype)


def measure_cases(harness: Harness, _: Work) -> Iterator[Case]:
    for name, grads in _gradients(_of_every_type(harness.has_float64)):
        yield _measure(harness, name, grads)
    if harness.measure_fp8 is None:
        return
    for format in fp8_reference.DTYPES:
        arrays = [uneven(0, shape) for shape in (_WHOLE, _ODD)]
        tensors = [fp8_reference.quantize(x, format, block) for x in arrays for block in FORMATS[format].blocks]
        yield _measure_fp8(harness.measure_fp8, format, tensors)
        for x in arrays:
            data, scale, block = fp8_reference.quantize(x, format, (1, 128))
            # e4m3 has no inf, so there this is NaN.
            bad_code = QTensor(spoiled(data, -1, np.inf), scale, block)
            bad_scale = QTensor(data, spoiled(scale, -1, np.nan), block)
            yield _measure_fp8(harness.measure_fp8, f"{format} {x.shape} with a non-finite code", [bad_code])
            yield _measure_fp8(harness.measure_fp8, f"{format} {x.shape} with a NaN scale", [bad_scale])


def _of_every_type(float64: bool) -> list[np.ndarray]:
    dtypes = (*FLOATS, np.dtype(np.float64)) if float64 else FLOATS
    return [uneven(seed, shape, dtype) for seed, dtype in enumerate(dtypes) for shape in (_WHOLE, _ODD)]


def _gradients(everything: list[np.ndarray]) -> Iterator[tuple[str, list[np.ndarray]]]:
    whole, odd = everything[:2]
    yield "finite values", everything
    yield "a value whose square overflows", [spoiled(odd, 5, 1e30)]
    yield "a value that overflows once unscaled", [spoiled(odd, 5, 3e38)]
    yield "NaN in the first array", [spoiled(whole, 4321, np.nan), odd]
    yield "inf in the last place", [whole, spoiled(odd.astype(np.float16), -1, -np.inf)]


def _numbered(name: str, arrays: Iterable[T]) -> dict[str, T]:
    return {f"{name} {number}": x for number, x in enumerate(arrays)}


def _listed(name: str, inputs: Arrays, like: list[np.ndarray]) -> list:
    return [inputs[key] for key in _numbered(name, like)]


def _scale(value: float) -> np.ndarray:
    return np.array(value, np.float32)


def _flag_and_norm(results: list[np.ndarray]) -> Answers:
    """The flag and the norm of float64 results, which overflow where float32 would."""
    values = np.concatenate([x.ravel() for x in results])
    found_inf = not np.isfinite(values.astype(np.float32)).all()
    norm = np.nan if found_inf else np.sqrt(np.sum(values**2))
    yield "found_inf", exactly(found_inf, np.bool_)
    yield "norm", near(norm, _NORM_ERROR * norm, np.float32)


def _unscale(harness: Harness, name: str, grads: list[np.ndarray], add_to: list[np.ndarray]) -> Case:
    def call(inputs: Arrays) -> Arrays:
        given, addends = _listed("grad", inputs, grads), _listed("add_to", inputs, add_to)
        results, found_inf, norm = harness.unscale(given, inputs["scale"], addends, inputs["add_scale"])
        return _numbered("result", results) | {"found_inf": found_inf, "norm": norm}

    def answers(_: Arrays) -> Answers:
        results = []
        for number, grad in enumerate(grads):
            first = grad.astype(np.float64) / _SCALE
            second = add_to[number].astype(np.float64) / _ADD_SCALE if add_to else 0
            results.append(first + second)
            dtype = np.float64 if grad.dtype == np.float64 else np.float32
            yield f"result {number}", near(results[-1], _ERROR * (np.abs(first) + np.abs(second)), dtype)
        yield from _flag_and_norm(results)

    scales = {"scale": _scale(_SCALE), "add_scale": _scale(_ADD_SCALE if add_to else 1)}
    return Case(name, _numbered("grad", grads) | _numbered("add_to", add_to) | scales, call, answers)


def _unscale_into(unscale_into: Callable, grads: list[np.ndarray], dtype: np.dtype) -> Case:
    """The norm is that of the results as they are stored."""

    def call(inputs: Arrays) -> Arrays:
        out = _listed("out", inputs, grads)
        found_inf, norm = unscale_into(out, _listed("grad", inputs, grads), inputs["scale"])
        return _numbered("result", out) | {"found_inf": found_inf, "norm": norm}

    def answers(_: Arrays) -> Answers:
        results = [exactly(grad / 4, dtype) for grad in grads]
        yield from _numbered("result", results).items()
        yield from _flag_and_norm([result.low for result in results])

    out = [np.zeros(grad.shape, dtype) for grad in grads]
    inputs = _numbered("grad", grads) | _numbered("out", out) | {"scale": _scale(4)}
    return Case(f"into {dtype}", inputs, call, answers)


def _measure(harness: Harness, name: str, grads: list[np.ndarray]) -> Case:
    def call(inputs: Arrays) -> Arrays:
        found_inf, norm = harness.measure(_listed("grad", inputs, grads), inputs["scale"])
        return {"found_inf": found_inf, "norm": norm}

    inputs = _numbered("grad", grads) | {"scale": _scale(_SCALE)}
    return Case(name, inputs, call, lambda _: _flag_and_norm([grad.astype(np.float64) / _SCALE for grad in grads]))


def _measure_fp8(measure_fp8: Callable, name: str, tensors: list[QTensor]) -> Case:
    def call(inputs: Arrays) -> Arrays:
        given = [QTensor(inputs[f"data {i}"], inputs[f"scale {i}"], q.block) for i, q in enumerate(tensors)]
        found_inf, norm = measure_fp8(given, inputs["scale"])
        return {"found_inf": found_inf, "norm": norm}

    inputs = _numbered("data", [q.data for q in tensors]) | _numbered("scale", [q.scale for q in tensors])
    inputs["scale"] = _scale(_SCALE)
    return Case(name, inputs, call, lambda _: _flag_and_norm([fp8_reference.dequantize(q) / _SCALE for q in tensors]))


_MOVING = ScaleRule(growth_factor=3, backoff_factor=0.25, growth_interval=5, hysteresis=2, min_scale=4, max_scale=100)
_HELD = ScaleRule(growth_interval=5, dynamic=False)
# The rule, whether the step overflows, and the state before it and after.
_STEPS = {
    "a clean step": (_MOVING, False, (32, 1, 1, True, 0.5, 7, 3), (32, 2, 1, False, 0.5, 7, 0)),
    "growth": (_MOVING, False, (32, 4, 1, False, 0.5, 7, 0), (96, 0, 2, False, 0.5, 7, 0)),
    "growth to the ceiling": (_MOVING, False, (64, 4, 1, False, 0.5, 7, 0), (100, 0, 2, False, 0.5, 7, 0)),
    "a first overflow": (_MOVING, True, (32, 3, 2, False, 0.5, 7, 0), (32, 0, 1, True, 0.5, 8, 1)),
    "backing off": (_MOVING, True, (32, 0, 1, True, 0.5, 7, 3), (8, 0, 0, True, 0.5, 8, 4)),
    "backing off to the floor": (_MOVING, True, (8, 0, 0, True, 0.5, 7, 3), (4, 0, 0, True, 0.5, 8, 4)),
    "a scale that is held": (_HELD, True, (32, 3, 1, False, 0.5, 7, 0), (32, 0, 0, True, 0.5, 8, 1)),
}


def update_scale_cases(harness: Harness, _: Work) -> Iterator[Case]:
    return (_update_scale(harness, name, *step) for name, step in _STEPS.items())


def _update_scale(harness: Harness, name: str, rule: ScaleRule, overflows: bool, old: tuple, new: tuple) -> Case:
    def call(inputs: Arrays) -> Arrays:
        state = ScalerState(*(inputs[field] for field in ScalerState._fields))
        return harness.update_scale(state, inputs["overflows"], rule)._asdict()

    inputs = ScalerState(*map(np.array, old, STATE_DTYPES))._asdict() | {"overflows": np.array(overflows)}
    return Case(name, inputs, call, lambda _: ScalerState(*map(exactly, new, STATE_DTYPES))._asdict().items())
