"""What `audit` returns, in both frameworks."""

import dataclasses
import html
import os

from fpmix_core import tables
from fpmix_core.audit.records import ROLES, Statistics
from fpmix_core.audit.row import Row
from fpmix_core.policy.policy import Policy
from fpmix_kernels.pickling import pickled_as


@pickled_as("fpmix.config.Audit")
@dataclasses.dataclass(frozen=True, repr=False)
class Audit:
    """It prints as a table, in a terminal or a notebook."""

    rows: tuple[Row, ...]
    loss: float
    """In float32."""
    loss_scale: float
    """The recommended one; 1 if nothing runs in fp16."""
    first_nonfinite: str | None
    """Where float32 itself first goes non-finite, if the loss or a gradient does."""
    policy: Policy
    """The target, with a rule for each weight that needs more precision."""

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draws each product's exponent histograms against the formats' ranges. It needs matplotlib."""
        try:
            from fpmix_core.audit import plot
        except ModuleNotFoundError as error:
            raise ImportError("the plot needs matplotlib. Install it, or fpmix with its [plot] extra.") from error
        plot.save(self.rows, self.loss_scale, path)

    def __repr__(self) -> str:
        return "\n".join([*tables.aligned(self._cells()), "", *self._summary()])

    def _repr_html_(self) -> str:
        header, *body = self._cells()
        rows = [_html_row("th", header), *(_html_row("td", cells) for cells in body)]
        paragraphs = [f"<p>{html.escape(line)}</p>" for line in self._summary()]
        return "".join(["<table>", *rows, "</table>", *paragraphs])

    def _cells(self) -> list[tuple[str, ...]]:
        cells: list[tuple[str, ...]] = [("product", "array", "amax", "underflow", "overflow", "SNR", "precision")]
        for row in self.rows:
            name = row.name
            precision = f"{row.advice}, since {row.reason}" if row.advice else row.precision
            for role in ROLES:
                if statistics := getattr(row, role):
                    cells.append((name, role, *_figures(statistics), precision))
                    # Only a product's first line has these.
                    name = precision = ""
        return cells

    def _summary(self) -> list[str]:
        changed = [row.name for row in self.rows if row.advice]
        count = f"{len(changed)} of {len(self.rows)} products need more precision"
        lines = [
            f"{count}: {', '.join(changed)}" if changed else count,
            f"float32 loss {self.loss:.4g}; recommended loss scale {self.loss_scale:.0f}",
        ]
        if self.first_nonfinite:
            lines.append(f"float32 itself goes non-finite: {self.first_nonfinite}")
        return lines


def _html_row(tag: str, cells: tuple[str, ...]) -> str:
    return "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def _figures(statistics: Statistics) -> tuple[str, ...]:
    amax, underflow, overflow, snr, _ = statistics
    return f"{amax:.2g}", _share(underflow), _share(overflow), f"{snr:.0f} dB"


def _share(share: float) -> str:
    if not share:
        return "0"
    return "<0.1%" if share < 0.001 else f"{share:.1%}"
