"""Draws an audit."""

import math
import os

import numpy as np
from matplotlib.figure import Figure

from fpmix_core.audit.records import ROLES, Statistics
from fpmix_core.audit.report import Audit, Row

_LOW, _HIGH = -48, 24
# The exponents of each format's smallest value, and of the end of its range.
_FP16, _FP8_WIDTH = (-24, 16), {"e4m3": 18, "e5m2": 32}


def save(audit: Audit, path: str | os.PathLike[str]) -> None:
    """A panel for each role, with a strip for each product."""
    rows = audit.rows
    figure = Figure(figsize=(15, 1.8 + 0.2 * len(rows)), layout="constrained")
    panels = figure.subplots(1, len(ROLES), sharey=True)
    for role, panel in zip(ROLES, panels, strict=True):
        shift = round(math.log2(audit.loss_scale)) if role == "dy" else 0
        found = [getattr(row, role) for row in rows]
        strips = np.ma.masked_equal([_strip(x, shift) for x in found], 0)
        extent = (_LOW, _HIGH, len(rows) - 0.5, -0.5)
        image = panel.imshow(
            strips, "viridis_r", "log", aspect="auto", interpolation="nearest", vmin=1e-6, vmax=1, extent=extent
        )
        for edge in _FP16:
            panel.axvline(edge, color="tab:red", linewidth=1, label="fp16's range" * (edge > 0))
        ranges = [(i, _fp8_range(row, role, x, shift)) for i, (row, x) in enumerate(zip(rows, found, strict=True))]
        if marks := [(edge, i) for i, edges in ranges for edge in edges]:
            panel.plot(*zip(*marks, strict=True), "k|", markersize=11, label="FP8's range, at the largest scale")
        panel.set(title=f"dy × 2^{shift}" if shift else role, xlabel="log2 of the magnitude", xlim=(_LOW, _HIGH + 0.2))
    panels[0].set_yticks(range(len(rows)), [row.name + f" → {row.advice}" * bool(row.advice) for row in rows], size=8)
    for label, row in zip(panels[0].get_yticklabels(), rows, strict=True):
        label.set_color("tab:red" if row.advice else "black")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.colorbar(image, ax=panels, label="share of values", shrink=min(1, 12 / len(rows)), anchor=(0, 1))
    figure.savefig(path, dpi=100)


def _strip(statistics: Statistics | None, shift: int) -> np.ndarray:
    """What lies beyond the picture is drawn at its edge."""
    counts = np.zeros(255) if statistics is None else np.array(statistics.histogram[1:])
    places = np.clip(np.arange(1, 256) - 127 + shift, _LOW, _HIGH - 1) - _LOW
    return np.bincount(places, counts) / max(counts.sum(), 1)


def _fp8_range(row: Row, role: str, statistics: Statistics | None, shift: int) -> tuple[int, ...]:
    if not row.precision.startswith("fp8") or role == "output" or not (statistics and 0 < statistics.amax < math.inf):
        return ()
    wide = role == "dy" and ("e5m2" in row.precision or ("tensorwise" in row.precision and "e4m3" not in row.precision))
    top = math.ceil(math.log2(statistics.amax / 1.75)) + 1 + shift
    return top - _FP8_WIDTH["e5m2" if wide else "e4m3"], top
