"""Trains the demo's model under several settings, and compares their held-out losses."""

import statistics
from collections.abc import Callable
from typing import Any

from examples.demo.task import STEPS, Task

SEEDS = (0, 1, 2)


def compare(title: str, runs: dict[str, tuple[Callable[[Task], Any], float | None]]) -> None:
    """Each entry makes a run, and has a target. The first is the baseline."""
    print(f"\n{title}: held-out loss after {STEPS} steps, for seeds {SEEDS}")
    baseline = None
    for name, (make, target) in runs.items():
        losses = []
        for seed in SEEDS:
            run = make(Task.of(None, STEPS, seed))
            for _ in run.train():
                pass
            losses.append(run.held_out_loss())
        baseline = baseline or statistics.mean(losses)
        print_row(name, losses, baseline, target)


def print_row(name: str, losses: list[float], baseline: float, target: float | None) -> None:
    excess = statistics.mean(losses) / baseline - 1
    verdict = "" if target is None else f"{target:.1%} {'met' if excess <= target else 'MISSED'}"
    print(f"{name:<24}{'  '.join(f'{loss:.4f}' for loss in losses)}  {excess:>+8.2%}  {verdict}", flush=True)
