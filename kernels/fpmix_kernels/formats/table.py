"""Every format."""

import math

from fpmix_kernels.arrays import A, Namespace
from fpmix_kernels.formats.description import POWER_OF_TWO, Format, Scales
from fpmix_kernels.formats.tiles import Block

_INFINITY_BITS, _MANTISSA_BITS = 0x7F800000, 0x7FFFFF


class PowersOfTwo(Scales):
    """The smallest power of two that serves, so that scaling rounds nothing."""

    levels = (POWER_OF_TWO,)

    def for_tiles(self, xp: Namespace[A], amax_bits: A, largest: float) -> A:
        fraction, exponent = math.frexp(largest)
        # Adding this carries into the exponent where the mantissa exceeds that of `largest`.
        carry = _MANTISSA_BITS - int((2 * fraction - 1) * 2**23)
        exponents = ((xp.clip(amax_bits, None, _INFINITY_BITS) + carry) >> 23) - (exponent - 1)
        scale = (xp.clip(exponents, 1, None) << 23).view(xp.float32)
        return xp.where(amax_bits >= _INFINITY_BITS, xp.nan, xp.where(amax_bits < 1 << 23, 1.0, scale))


POWERS_OF_TWO = PowersOfTwo()
FP8_BLOCKS: tuple[Block, ...] = (None, (1, -1), (1, 32), (1, 128), (128, 128))

FORMATS = {
    "e4m3": Format(
        dtype_name="float8_e4m3fn",
        bits=8,
        largest=448,  # An integer, which torch.compile takes for a constant even with `dynamic=True`.
        smallest=2.0**-9,
        scales=POWERS_OF_TWO,
        blocks=FP8_BLOCKS,
    ),
    "e5m2": Format(
        dtype_name="float8_e5m2",
        bits=8,
        largest=57344,
        smallest=2.0**-16,
        scales=POWERS_OF_TWO,
        blocks=FP8_BLOCKS,
        pairs_with_itself=False,
    ),
}
