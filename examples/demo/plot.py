"""Draws each run's loss and loss scale."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from examples.demo.task import Step


def save(histories: dict[str, dict[str, list[Step]]], path: Path) -> None:
    """`histories` holds the steps of each policy, for each framework."""
    figure = Figure(figsize=(5.5 * len(histories), 6), layout="constrained")
    axes = figure.subplots(2, len(histories), sharex=True, sharey="row", squeeze=False, height_ratios=(2, 1))
    for (above, below), (framework, runs) in zip(axes.T, histories.items(), strict=True):
        for policy, steps in runs.items():
            loss, scale, skipped = map(np.array, zip(*steps, strict=True))
            (line,) = above.plot(loss, label=policy, linewidth=0.8, alpha=0.8)
            if policy == "fp16":
                below.step(range(len(scale)), scale, where="post", color=line.get_color(), label=policy)
                below.plot(np.flatnonzero(skipped), scale[skipped], "kx", label="skipped step")
        above.set(title=framework, ylabel="training loss (nats per byte)")
        below.set(xlabel="step", ylabel="loss scale")
        below.set_yscale("log", base=2)
        above.legend()
        below.legend()
    figure.savefig(path, dpi=110)
