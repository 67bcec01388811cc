"""What a case is, how it reaches a framework, and the values that cases are made of."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

Arrays = dict[str, Any]
FLOATS = np.dtype(np.float32), np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16)


class Answer(NamedTuple):
    """The least and the greatest that each value of an output may be. NaN stands for any non-finite value."""

    dtype: Any
    low: Any
    high: Any

    def admits(self, output: np.ndarray) -> bool:
        if output.dtype != self.dtype or output.shape != np.shape(self.low):
            return False
        values = output.astype(np.float64)
        within = (self.low <= values) & (values <= self.high)
        return bool(np.where(np.isfinite(self.low), within, ~np.isfinite(values)).all())


def exactly(values: Any, dtype: Any) -> Answer:
    rounded = np.asarray(values).astype(dtype).astype(np.float64)
    return Answer(dtype, rounded, rounded)


def near(values: Any, error: Any, dtype: Any) -> Answer:
    """`values`, give or take `error`, and then rounded to `dtype`."""
    return Answer(dtype, exactly(values - error, dtype).low, exactly(values + error, dtype).high)


Answers = Iterable[tuple[str, Answer]]


class Case(NamedTuple):
    """One call of a kernel."""

    name: str
    inputs: Arrays
    """NumPy arrays, by name."""
    call: Callable[[Arrays], Arrays]
    """From the inputs on the device to the outputs there."""
    answers: Callable[[Arrays], Answers]
    """Each output's name and answer. It gets the outputs, because one may be stored relative to another."""


class Probe(NamedTuple):
    """One framework on one device. The functions after `dtype` take the back end's name last."""

    ops: Any
    run: Callable[[Sequence[Case]], list[Arrays]]
    """Makes the calls, and gives each one's outputs as NumPy arrays."""
    dtype: Callable[[str], Any]
    measure: Callable[..., Any]
    """`(arrays, scale, backend)` gives the overflow flag and the norm."""
    product: Callable[..., list[Any]]
    """`(work, a, b, backend)` casts two float matrices and gives their product, once for each way to the kernel."""
    adam: Callable[..., Any]
    """`(items, verdict, seed, backend)` gives each item's new weight and moments."""
    unscale_into: Callable[..., Any] | None = None
    """`(out, arrays, scale, backend)`, if the framework writes results into tensors of the caller's choice."""
    measure_fp8: Callable[..., Any] | None = None
    """`measure` for `QTensor`s, if the framework keeps gradients in FP8."""
    has_float64: bool = False


def uneven(seed: int, shape: tuple[int, ...], dtype: Any = np.float32) -> np.ndarray:
    """Values of up to about 2**8. Neighbouring rows, columns and tiles differ in size, so a misplaced scale shows."""
    rng = np.random.default_rng(seed)
    rows, columns = np.arange(shape[-2])[:, None], np.arange(shape[-1])
    exponents = rng.integers(2, size=(*shape[:-1], 1)) + rng.integers(2, size=shape[-1])
    exponents += (rows // 32 + columns // 32) % 2 + (rows // 128 + 2 * (columns // 128)) % 3
    values = np.ldexp(rng.standard_normal(shape, np.float32), exponents)
    # The last value is the easiest to lose, so it is a large one.
    values.flat[-1] = 300
    return values.astype(dtype)


def spoiled(x: np.ndarray, position: int, value: float) -> np.ndarray:
    """A copy with one value changed."""
    x = x.copy()
    x.flat[position] = value
    return x
