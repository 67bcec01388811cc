"""What `audit` returns, in both frameworks."""

import dataclasses
import html
import os
from typing import NamedTuple

from fpmix_core import tables
from fpmix_core.audit.records import ROLES, Statistics
from fpmix_core.policy.policy import Policy
from fpmix_kernels.pickling import pickled_as


@pickled_as("fpmix.config._AuditRow")
class Row(NamedTuple):
    """One product. In one with no weight, `w` is the second factor."""

    operation: str
    path: str | None
    module: str
    precision: str
    """What the target gives it."""
    x: Statistics
    w: Statistics
    output: Statistics
    dy: Statistics | None
    """`None` if no gradient reaches it."""
    advice: str | None
    """The precision that it needs instead, if any."""
    reason: str | None

    @property
    def name(self) -> str:
        return self.path or f"({' '.join(filter(None, (self.operation, self.module)))})"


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
        plot.save(self, path)

    def __repr__(self) -> str:
        return "\n".join([*tables.aligned(self._cells()), "", *self._summary()])

    def _repr_html_(self) -> str:
        rows = [
            f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"
            for i, cells in enumerate(self._cells())
            for tag in ["td" if i else "th"]
        ]
        return f"<table>{''.join(rows)}</table>" + "".join(f"<p>{html.escape(line)}</p>" for line in self._summary())

    def _cells(self) -> list[tuple[str, ...]]:
        cells: list[tuple[str, ...]] = [("product", "array", "amax", "underflow", "overflow", "SNR", "precision")]
        for row in self.rows:
            name, precision = row.name, f"{row.advice}, since {row.reason}" if row.advice else row.precision
            for role in ROLES:
                if x := getattr(row, role):
                    cells.append(
                        (
                            name,
                            role,
                            f"{x.amax:.2g}",
                            _share(x.underflow),
                            _share(x.overflow),
                            f"{x.snr:.0f} dB",
                            precision,
                        )
                    )
                    name = precision = ""
        return cells

    def _summary(self) -> list[str]:
        changed = [row.name for row in self.rows if row.advice]
        lines = [
            f"{len(changed)} of {len(self.rows)} products need more precision{': ' * bool(changed)}{', '.join(changed)}"
        ]
        lines += [f"float32 loss {self.loss:.4g}; recommended loss scale {self.loss_scale:.0f}"]
        return lines + [f"float32 itself goes non-finite: {self.first_nonfinite}"] * bool(self.first_nonfinite)


def _share(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}" if share else "0"
