"""Stochastic rounding, from a counter. Random bits are int32, which both frameworks multiply modulo 2**32."""

import math
from typing import Any

from fpmix_kernels.backends.portable.scaling import Array

_GOLDEN = 0x9E3779B9 - 2**32


def _top(bits: Array, count: int) -> Array:
    return (bits >> (32 - count)) & ((1 << count) - 1)


def _mixed(x: Array) -> Array:
    """The finaliser of MurmurHash3."""
    x = (x ^ _top(x, 16)) * (0x85EBCA6B - 2**32)
    x = (x ^ _top(x, 19)) * (0xC2B2AE35 - 2**32)
    return x ^ _top(x, 16)


def noise_of(xp: Any, like: Array, seed: Array, count: Array, number: int, first: Array | None) -> Array:
    """Each element's random bits. The low half rounds its weight, the high half m, and a remix v."""
    key = _mixed(_mixed(_mixed(seed + _GOLDEN) + count) + number)
    place = {"device": like.device} if hasattr(like, "is_cuda") else {}
    elements = xp.arange(math.prod(like.shape), dtype=xp.int32, **place).reshape(like.shape)
    return _mixed((elements if first is None else elements + first) * _GOLDEN + key)


def remixed(noise: Array) -> Array:
    return _mixed(noise + _GOLDEN)


def fraction(xp: Any, noise: Array, count: int) -> Array:
    """The top `count` bits, as a fraction in [0, 1)."""
    return xp.astype(_top(noise, count), xp.float32) * 2.0**-count


def whole(xp: Any, x: Array, chance: Array) -> Array:
    """`x` rounded up with the probability of its fractional part."""
    below = xp.floor(x)
    return xp.where(chance < x - below, below + 1, below)


def rounded_at_random(xp: Any, x: Array, dtype: Any, noise: Array) -> Array:
    """Float32 `x` as one of its two neighbours in `dtype`."""
    if dtype == xp.bfloat16:
        rounded = ((x.view(xp.int32) + (noise & 0xFFFF)) & -0x10000).view(xp.float32)
    elif dtype == xp.float16:
        magnitude = xp.clip(xp.abs(x), None, 65536.0)
        place = (xp.clip(magnitude.view(xp.int32) & 0x7F800000, 113 << 23, None) - (10 << 23)).view(xp.float32)
        rounded = xp.copysign(whole(xp, magnitude / place, fraction(xp, noise << 16, 16)) * place, x)
    else:
        return x
    return xp.astype(xp.where(x != x, x, rounded), dtype)
