"""What a narrow format would do to the arrays of a product, reduced to a few numbers."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fpmix_kernels.backends.portable.fp8 import scale_for
from fpmix_kernels.backends.portable.scaling import Array
from fpmix_kernels.formats import FORMATS, Block

EXPONENTS = 256


class Cast(NamedTuple):
    """How one array is narrowed. FP8 tiles lie along its last axis."""

    format: str
    """An FP8 format, or the name of a dtype."""
    block: Block = None


class Summary(NamedTuple):
    amax: Any
    underflows: Any
    overflows: Any
    signal: Any
    noise: Any
    """Sums of squares, in units of `amax`. Values that overflow are left out of the noise."""
    row_noise: Any
    """The sum, over the rows that are not zero, of each one's noise relative to its own signal."""
    rows: Any
    exponents: Any
    """How many values have each of float32's biased exponents. Zero has 0."""


class Meter(NamedTuple):
    """The measurements, in one framework."""

    xp: Any
    ops: Any
    barrier: Callable[[Array], Array]
    """Keeps a compiler from dropping a cast that is widened again."""
    count: Callable[[Array], Array]
    """The histogram of a vector of exponents."""

    def rounded(self, x: Array, cast: Cast) -> Array:
        xp = self.xp
        if cast.format not in FORMATS:
            return xp.astype(self.barrier(xp.astype(x, getattr(xp, cast.format))), xp.float32)
        if cast.block is None and x.ndim > 2:  # Each matrix has its own scale.
            return self.rounded(x.reshape(len(x), -1), cast._replace(block=(1, -1))).reshape(x.shape)
        return self.ops.dequantize(self.ops.quantize(x, cast.format, block=cast.block))

    def forward(
        self, product: Callable[..., Array], factors: Sequence[Array], casts: Sequence[Cast], result: Cast
    ) -> tuple[list[Summary], Array]:
        """Each factor's summary, and the product as the narrow formats would give it."""
        narrow = [self.rounded(x, cast) for x, cast in zip(factors, casts, strict=True)]
        return list(map(self.summary, factors, narrow)), self.rounded(product(*narrow), result)

    def gradient(self, dy: Array, cast: Cast) -> Summary:
        """In fp16 the loss scale is not known yet, so this is what `dy` would lose at the best one for it."""
        if cast.format != "float16":
            return self.summary(dy, self.rounded(dy, cast))
        scale = scale_for(self.xp, self.amax(dy).view(self.xp.int32), "e5m2")
        return self.summary(dy, self.rounded(dy / scale, cast) * scale)

    def amax(self, x: Array) -> Array:
        """As integers, NaN comes last, so a maximum cannot lose one."""
        return self.xp.max(x.view(self.xp.int32) & 0x7FFFFFFF).view(self.xp.float32)

    def summary(self, x: Array, narrow: Array) -> Summary:
        xp = self.xp
        x, narrow = (a.reshape(-1, x.shape[-1] if x.ndim else 1) for a in (x, narrow))
        bits = x.view(xp.int32) & 0x7FFFFFFF
        amax, exponents = xp.max(bits).view(xp.float32), self.count((bits >> 23).reshape(-1))
        unit, finite = 1 / xp.clip(amax, 2.0**-126, 2.0**126), xp.isfinite(narrow)
        signal, noise = (xp.sum(a * a, 1) for a in (x * unit, xp.where(finite, narrow - x, 0.0) * unit))
        return Summary(
            amax,
            underflows=xp.count_nonzero((narrow == 0) & (bits >= 1 << 23)),
            overflows=xp.count_nonzero(~finite),
            signal=xp.sum(signal),
            noise=xp.sum(noise),
            row_noise=xp.sum(xp.where(signal > 0, xp.clip(noise / signal, None, 1.0), 0.0)),
            rows=xp.count_nonzero(signal),
            exponents=exponents,
        )
