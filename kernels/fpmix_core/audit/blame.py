"""Says where a step first goes non-finite."""

import dataclasses

FINITE, INFINITE, NAN = range(3)


@dataclasses.dataclass
class Blame:
    """An operation is to blame if its results are worse than its operands, so a mask of -inf is not.

    An infinity may be harmless, so the first NaN is named as well.
    """

    events: dict[int, str] = dataclasses.field(default_factory=dict)

    def note(self, operation: str, badness: int, dtype: str, place: str) -> None:
        kind = f"{'NaN' if badness == NAN else 'inf'}{f' as {dtype}' * (dtype != 'float32')}"
        self.events.setdefault(badness, f"{operation} gives {kind} in {place}")

    @property
    def is_settled(self) -> bool:
        return NAN in self.events

    def __str__(self) -> str:
        return "; then ".join(self.events.values()) or "an input, a buffer or a constant brings it in"
