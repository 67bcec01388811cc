"""Times contestants in turn, so that a noisy machine slows them all alike."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import jax

Times = dict[str, list[float]]


def race(contestants: dict[str, Callable[[], Any]], rounds: int = 21, prepare: Callable[[str], Any] = str) -> Times:
    """Each contestant's time in every round, in seconds. `prepare(name)` comes before each run, untimed."""
    times: Times = {name: [] for name in contestants}
    for round_ in range(rounds):
        for name in list(contestants)[:: -1 if round_ % 2 else 1]:
            # An untimed run first: the previous contestant's threads may still be spinning.
            prepare(name)
            contestants[name]()
            prepare(name)
            start = time.perf_counter()
            contestants[name]()
            times[name].append(time.perf_counter() - start)
    return times


def heading(title: str) -> None:
    print(f"\n{title}\n{'work':<44}{'fpmix':>11}  {'peer':<30}{'':>11}{'speed-up':>10}  target")


def report(work: str, times: Times, peer: str, target: float | None = None, ours: str = "fpmix") -> None:
    """Prints median times, and the median of the rounds' ratios."""
    ratio = statistics.median(theirs / mine for mine, theirs in zip(times[ours], times[peer], strict=True))
    mine, theirs = (f"{1e3 * statistics.median(times[name]):.2f} ms" for name in (ours, peer))
    verdict = "" if target is None else f"{target:.3g}x {'met' if ratio >= target else 'MISSED'}"
    print(f"{work:<44}{mine:>11}  {peer:<30}{theirs:>11}{ratio:>9.2f}x  {verdict}", flush=True)


class Donating:
    """Runs `state = step(state, *fixed)` under jit, donating the state."""

    def __init__(self, step: Callable[..., Any], state: Any, *fixed: Any) -> None:
        self._state, self._fixed = jax.tree.map(jax.numpy.copy, state), fixed
        start = time.perf_counter()
        self._compiled = jax.jit(step, donate_argnums=0).lower(state, *fixed).compile()
        self.compile_seconds = time.perf_counter() - start
        self.temporary_bytes = self._compiled.memory_analysis().temp_size_in_bytes

    def __call__(self) -> None:
        self._state = jax.block_until_ready(self._compiled(self._state, *self._fixed))
