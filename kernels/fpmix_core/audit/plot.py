"""Draws an audit."""

import math
import os
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from fpmix_core.audit.records import ROLES, Statistics, casts_of
from fpmix_core.audit.row import Row
from fpmix_core.policy.recipe import recipe_printed_as
from fpmix_kernels.formats import FORMATS

_LOW, _HIGH = -48, 24
# The exponents of fp16's smallest value, and of the end of its range.
_FP16 = -24, 16


def save(rows: Sequence[Row], loss_scale: float, path: str | os.PathLike[str]) -> None:
    """A panel for each role, with a strip for each product."""
    figure = Figure(figsize=(15, 1.8 + 0.2 * len(rows)), layout="constrained")
    panels = figure.subplots(1, len(ROLES), sharey=True)
    for role, panel in zip(ROLES, panels, strict=True):
        image = _draw(panel, rows, role, shift=round(math.log2(loss_scale)) if role == "dy" else 0)
    names = [f"{row.name} → {row.advice}" if row.advice else row.name for row in rows]
    panels[0].set_yticks(range(len(rows)), names, size=8)
    for label, row in zip(panels[0].get_yticklabels(), rows, strict=True):
        label.set_color("tab:red" if row.advice else "black")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=2)
    figure.colorbar(image, ax=panels, label="share of values", shrink=min(1, 12 / len(rows)), anchor=(0, 1))
    figure.savefig(path, dpi=100)


def _draw(panel: Axes, rows: Sequence[Row], role: str, shift: int) -> AxesImage:
    """One role's histograms, times 2**shift, against the formats' ranges."""
    strips = np.ma.masked_equal([_strip(getattr(row, role), shift) for row in rows], 0)
    extent = (_LOW, _HIGH, len(rows) - 0.5, -0.5)
    image = panel.imshow(
        strips, "viridis_r", "log", aspect="auto", interpolation="nearest", vmin=1e-6, vmax=1, extent=extent
    )
    smallest, end = _FP16
    panel.axvline(smallest, color="tab:red", linewidth=1)
    panel.axvline(end, color="tab:red", linewidth=1, label="fp16's range")
    marks = [(edge, i) for i, row in enumerate(rows) for edge in range_of_codes(row, role, shift)]
    if marks:
        panel.plot(*zip(*marks, strict=True), "k|", markersize=11, label="the recipe's range, at the largest scale")
    panel.set(title=f"dy × 2^{shift}" if shift else role, xlabel="log2 of the magnitude", xlim=(_LOW, _HIGH + 0.2))
    return image


def _strip(statistics: Statistics | None, shift: int) -> np.ndarray:
    """What lies beyond the picture is drawn at its edge."""
    counts = np.zeros(255) if statistics is None else np.array(statistics.histogram[1:])
    places = np.clip(np.arange(1, 256) - 127 + shift, _LOW, _HIGH - 1) - _LOW
    return np.bincount(places, counts) / max(counts.sum(), 1)


def range_of_codes(row: Row, role: str, shift: int) -> tuple[int, ...]:
    """The exponents between which a recipe can hold the array, under the scale of its largest value."""
    recipe, statistics = recipe_printed_as(row.precision), getattr(row, role)
    format = None if recipe is None else FORMATS.get(casts_of(recipe)[role].format)
    if format is None or statistics is None or not 0 < statistics.amax < math.inf:
        return ()
    scale_exponent = math.ceil(math.log2(statistics.amax / format.largest))
    top = scale_exponent + math.ceil(math.log2(format.largest)) + shift
    return top - format.octaves, top
