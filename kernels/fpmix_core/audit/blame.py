"""Says where a step first goes non-finite."""

import dataclasses
import enum


class Finiteness(enum.IntEnum):
    """Of some values, from best to worst."""

    FINITE = enum.auto()
    INFINITE = enum.auto()
    NAN = enum.auto()

    @classmethod
    def of(cls, has_nan: bool, has_inf: bool) -> "Finiteness":
        if has_nan:
            return cls.NAN
        return cls.INFINITE if has_inf else cls.FINITE


@dataclasses.dataclass
class Blame:
    """An operation is to blame if its results are worse than its operands, so a mask of -inf is not.

    An infinity may be harmless, so the first NaN is named as well.
    """

    events: dict[Finiteness, str] = dataclasses.field(default_factory=dict)

    def note(self, operation: str, result: Finiteness, dtype: str, place: str) -> None:
        value = "NaN" if result is Finiteness.NAN else "inf"
        if dtype != "float32":
            value += f" as {dtype}"
        self.events.setdefault(result, f"{operation} gives {value} in {place}")

    @property
    def is_settled(self) -> bool:
        return Finiteness.NAN in self.events

    def __str__(self) -> str:
        return "; then ".join(self.events.values()) or "an input, a buffer or a constant brings it in"
