"""Adds up what a front end measures of each product, over all its calls."""

import dataclasses
import math
import threading
from typing import Any, NamedTuple

import numpy as np

from fpmix_core.policy.policy import Compute
from fpmix_core.policy.precision import DTYPE_NAMES
from fpmix_core.policy.recipe import Recipe, spec_of
from fpmix_kernels.backends.portable.statistics import EXPONENTS, Cast, Summary
from fpmix_kernels.pickling import pickled_as

ROLES = ("x", "w", "output", "dy")
# The least magnitude in each bin of a histogram.
MAGNITUDES = np.ldexp(1.0, np.arange(EXPONENTS) - 127)


def casts_of(compute: Compute) -> dict[str, Cast]:
    if not isinstance(compute, Recipe):
        return dict.fromkeys(ROLES, Cast(DTYPE_NAMES[compute]))
    plan = spec_of(compute)
    casts = (
        Cast("e4m3", plan.block),
        Cast("e4m3", plan.weight_block),
        Cast("bfloat16"),
        Cast(plan.grad_format, plan.block),
    )
    return dict(zip(ROLES, casts, strict=True))


@pickled_as("fpmix.config._AuditStatistics")
class Statistics(NamedTuple):
    """One of a product's arrays under the target."""

    amax: float
    underflow: float
    overflow: float
    """The shares of its non-zero values that would become zero, and non-finite."""
    snr: float
    """Signal to noise, in decibels."""
    histogram: tuple[int, ...]
    """Entry i counts the magnitudes from 2**(i - 127) up to twice that. Entry 0 counts zeros."""


@dataclasses.dataclass
class Tally:
    """A sum of summaries, in float64."""

    amax: float = 0.0
    underflows: float = 0.0
    overflows: float = 0.0
    signal: float = 0.0
    noise: float = 0.0
    row_noise: float = 0.0
    rows: float = 0.0
    exponents: Any = 0

    def add(self, summary: Summary) -> None:
        amax = float(summary.amax)
        self.amax, self.exponents = largest(self.amax, amax), self.exponents + np.array(summary.exponents.tolist())
        for name in ("underflows", "overflows", "signal", "noise", "row_noise", "rows"):
            unit = amax * amax if name in ("signal", "noise") else 1
            setattr(self, name, getattr(self, name) + float(getattr(summary, name)) * unit)

    def by_row(self) -> Statistics:
        """Each row counts alike, so that one huge token cannot hide the loss of all the others."""
        return self._statistics(self.underflows, self.overflows, self.row_noise / max(self.rows, 1))

    def as_whole(self) -> Statistics:
        return self._statistics(self.underflows, self.overflows, self.noise / (self.signal or 1))

    def in_fp16(self, scale: float) -> Statistics:
        """At this loss scale. The noise of values below fp16's normal range is estimated from the histogram."""
        counts, sizes = self.exponents[1:], MAGNITUDES[1:] * scale
        noise = counts * np.where(sizes < 2.0**-25, 7 / 3 * sizes**2, 2.0**-48 / 12) * (sizes < 2.0**-14) / scale**2
        overflows = max(counts[sizes >= 2.0**16].sum(), self.amax * scale >= 65520)
        return self._statistics(
            counts[sizes < 2.0**-25].sum(), overflows, (self.noise + noise.sum()) / (self.signal or 1)
        )

    def _statistics(self, underflows: float, overflows: float, noise: float) -> Statistics:
        count = max(int(self.exponents[1:].sum()), 1)
        snr = (
            -math.inf
            if overflows or math.isnan(noise)
            else -10 * math.log10(min(noise, 1)) + 0.0
            if noise
            else math.inf
        )
        return Statistics(
            self.amax, float(underflows / count), float(overflows / count), snr, tuple(self.exponents.tolist())
        )


@dataclasses.dataclass(eq=False)
class Record:
    operation: str
    path: str | None
    module: str
    compute: Compute
    tallies: dict[str, Tally] = dataclasses.field(default_factory=dict)
    gradient_amax: float = 0.0
    """Of the gradients that the product hands back."""
    later: dict[tuple["Record", ...], float] = dataclasses.field(default_factory=dict)
    """The amax of values made from its output, which are fp16 for as long as all the key's products are."""
    # JAX may report from several threads.
    _lock: Any = dataclasses.field(default_factory=threading.Lock)

    def add(self, role: str, summary: Summary) -> None:
        with self._lock:
            self.tallies.setdefault(role, Tally()).add(summary)

    def add_later(self, sources: tuple["Record", ...], amax: float) -> None:
        self.later[sources] = max(self.later.get(sources, 0), amax)

    def add_gradient(self, amax: Any) -> None:
        with self._lock:
            self.gradient_amax = largest(self.gradient_amax, float(amax))


class Records(dict[Any, Record]):
    def of(self, operation: str, path: str | None, module: str, shape: Any, compute: Compute) -> Record:
        """Products share a record if they share a weight or, with none, a module and a shape."""
        key = operation, str(compute), path or (module, tuple(shape))
        return self.setdefault(key, Record(operation, path, module, compute))

    def are_finite(self) -> bool:
        return all(
            math.isfinite(x) for r in self.values() for x in (r.gradient_amax, *(t.amax for t in r.tallies.values()))
        )


def largest(*values: float) -> float:
    """NaN if any is."""
    return float(np.max(values))
