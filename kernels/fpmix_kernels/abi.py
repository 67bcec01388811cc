"""The layouts and signatures of `include/fpmix/abi.h`, for ctypes."""

from ctypes import Structure, c_char_p, c_double, c_int64, c_void_p

VERSION = 1

NONE, F32, F16, BF16, F64 = range(5)


class Threads(Structure):
    _fields_ = (("count", c_int64), ("submit", c_void_p), ("pool", c_void_p), ("openmp", c_void_p))


class ScaleRule(Structure):
    _fields_ = (
        *((name, c_double) for name in ("growth_factor", "backoff_factor", "min_scale", "max_scale")),
        *((name, c_int64) for name in ("growth_interval", "hysteresis", "dynamic")),
    )


# The functions that return an `fpmix_error`, with their argument types.
CHECKED: dict[str, list[type]] = {
    "fpmix_select_isa": [c_char_p],
    "fpmix_unscale": [c_void_p, c_int64, *[c_void_p] * 5],
    "fpmix_update_scale": [c_void_p] * 4,
}
