"""What `explain` returns, in both frameworks."""

import dataclasses
from typing import NamedTuple


class Product(NamedTuple):
    """One matrix product or convolution."""

    operation: str
    path: str | None
    """The weight's path; `None` for a product of activations."""
    shape: tuple[int, ...]
    """The weight's shape as the product sees it; with no weight, the second operand's."""
    precision: str
    rule: str | None
    """The pattern that chose the precision, if one did."""


class Untouched(NamedTuple):
    """An operation that runs as written."""

    operation: str
    path: str | None
    reason: str


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """The products that a policy governs, in running order, and what it leaves alone."""

    rows: tuple[Product, ...]
    untouched: tuple[Untouched, ...]

    def __repr__(self) -> str:
        table = [("operation", "weight", "shape", "precision", "rule")] + [
            (row.operation, row.path or "-", "x".join(map(str, row.shape)), row.precision, row.rule or "-")
            for row in self.rows
        ]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
        if self.untouched:
            lines += ["", "Left untouched:"]
            for operation, path, reason in self.untouched:
                lines.append(f"  {operation}{f' on {path}' if path else ''}: {reason}")
        return "\n".join(lines)
