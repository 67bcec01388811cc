"""What `memory_report` returns, in both frameworks."""

import dataclasses

from fpmix_kernels.pickling import pickled_as


@pickled_as("fpmix.config.MemoryReport")
@dataclasses.dataclass(frozen=True, repr=False)
class MemoryReport:
    """The count of a model's parameters, and the bytes that training holds for them."""

    parameters: int
    weights: int
    gradients: int
    state: int

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.state

    @property
    def bytes_per_parameter(self) -> float:
        return self.total / max(self.parameters, 1)

    def __repr__(self) -> str:
        lines = [f"{f'{self.parameters:,} parameters':<26}{'MiB':>8}{'bytes each':>12}"]
        for name in ("weights", "gradients", "state", "total"):
            size = getattr(self, name)
            lines.append(f"{name:<26}{size / 2**20:>8.2f}{size / max(self.parameters, 1):>12.2f}")
        return "\n".join(lines)
