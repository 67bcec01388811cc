"""One step of Adam, and the codes of its low-bit moments."""

from typing import Any

from fpmix_kernels import abi
from fpmix_kernels.backends.portable import fp8, rounding
from fpmix_kernels.backends.portable.scaling import Array, clip_factor, inverse_scale, scaled
from fpmix_kernels.formats import QTensor, dtype_name
from fpmix_kernels.moments import BLOCK, GradientCheck, Hyperparameters, Item, Moments, as_rows, layout

_M_LEVELS = 127.0
_V_LEVELS = {"uint8": 255.0, "int16": 32767.0}


def clipped(xp: Any, verdict: GradientCheck, max_norm: Array) -> GradientCheck:
    """The verdict with a further clip in its factor."""
    factor = verdict.factor * clip_factor(xp, verdict.norm * verdict.factor, max_norm)
    # torch 2.11 cannot carry what `_replace` makes out of a compiled function.
    return GradientCheck(verdict.scale, factor, verdict.found_inf, verdict.norm)


def step(xp: Any, item: Item, verdict: GradientCheck, seed: Array) -> tuple[Array, Moments]:
    """The new weight and moments; the old ones if the verdict is an overflow."""
    settings, flags, count = Hyperparameters(*item.settings), item.flags, item.steps_taken + 1
    weight, grad = xp.astype(item.weight, xp.float32), item.grad
    if isinstance(grad, QTensor):
        grad = fp8.dequantize(xp, grad, xp.float32).reshape(weight.shape)
    grad = scaled(xp, grad, inverse_scale(xp, verdict.scale)) * (
        -verdict.factor if flags & abi.MAXIMIZE else verdict.factor
    )
    if flags & abi.COUPLED:
        grad = grad + weight * settings.decay
    # A larger one's square would be inf, which would freeze the weight for good.
    grad = xp.clip(grad, -(2.0**63), 2.0**63)

    m, v = decode(xp, item.moments)
    m = (m - m * settings.m_rate) + grad * settings.m_rate
    v = (v - v * settings.v_rate) + grad * grad * settings.v_rate
    size = xp.sqrt(v / _bias(xp, settings.v_rate, count) + settings.eps_root) + settings.eps
    direction = m / _bias(xp, settings.m_rate, count)
    if flags & abi.NESTEROV:
        ahead = m * ((1 - settings.m_rate) / _bias(xp, settings.m_rate, count + 1))
        direction = ahead + grad * (settings.m_rate / _bias(xp, settings.m_rate, count))
    direction = xp.where(size == 0, 0.0, direction / size)
    if flags & abi.DECOUPLED:
        direction = direction + weight * settings.decay
    weight = weight - direction * settings.lr

    moments = Moments(m, v)
    if item.moments.v_scale is not None or item.weight.dtype != xp.float32:
        noise = rounding.noise_of(xp, weight, seed, count, item.number, item.first)
        weight = rounding.rounded_at_random(xp, weight, item.weight.dtype, noise)
        if item.moments.v_scale is not None:
            moments = encode(xp, m, v, dtype_name(item.moments.v.dtype), item.moments.v_scale.ndim - 1, noise)
    weight, *arrays = (
        None if old is None else xp.where(verdict.found_inf, old, new)
        for old, new in zip((item.weight, *item.moments), (weight, *moments), strict=True)
    )
    return weight, Moments(*arrays)


def _bias(xp: Any, rate: Array, count: Array) -> Array:
    """`1 - (1 - rate) ** count`, without the cancellation."""
    return -xp.expm1(xp.log1p(-rate) * xp.astype(count, xp.float32))


def decode(xp: Any, moments: Moments) -> tuple[Array, Array]:
    """m and v as float32."""
    if moments.v_scale is None:
        return moments.m, moments.v
    m, v = xp.astype(moments.m, xp.float32), xp.astype(moments.v, xp.float32)
    sqrt_v = v * v * _spread(xp, moments.v_scale / _V_LEVELS[dtype_name(moments.v.dtype)] ** 2, v.shape)
    return m * _spread(xp, moments.m_scale / _M_LEVELS, m.shape) * sqrt_v, sqrt_v * sqrt_v


def encode(xp: Any, m: Array, v: Array, v_dtype: str, leading: int | None = None, noise: Any = None) -> Moments:
    """Float32 m and v as they are stored. With no `noise`, each is rounded to its nearest code."""
    if v_dtype == "float32":
        return Moments(m, v)
    scale_shape, levels = layout(v.shape, v_dtype, leading).v_scale[0], _V_LEVELS[v_dtype]
    sqrt_v = xp.sqrt(v)
    v_scale = _block_max(xp, sqrt_v, scale_shape)
    unit = v_scale / levels**2
    squared = sqrt_v * _spread(xp, _reciprocal(xp, unit), v.shape)
    below = xp.floor(xp.clip(xp.sqrt(squared), None, levels - 1))
    low, high = (below * below) ** 2, ((below + 1) * (below + 1)) ** 2
    chance = 0.5 if noise is None else rounding.fraction(xp, rounding.remixed(noise), 24)
    # Unbiased in v, and never zero for a positive value.
    code = xp.where(chance * (high - low) < squared * squared - low, below + 1, below)
    code = xp.where(sqrt_v > 0, xp.clip(code, 1.0, None), 0.0)

    stored = code * code * _spread(xp, unit, v.shape)
    relative = xp.where(stored > 0, m / stored, 0.0)
    m_scale = _block_max(xp, xp.abs(relative), scale_shape)
    size = xp.clip(xp.abs(relative) * _spread(xp, _reciprocal(xp, m_scale / _M_LEVELS), m.shape), None, _M_LEVELS)
    size = rounding.whole(xp, size, 0.5 if noise is None else rounding.fraction(xp, noise, 16))
    return Moments(
        xp.astype(xp.copysign(size, relative), xp.int8), xp.astype(code, getattr(xp, v_dtype)), m_scale, v_scale
    )


def _reciprocal(xp: Any, unit: Array) -> Array:
    return xp.where(unit >= 2.0**-126, 1 / unit, 0.0)


def _block_max(xp: Any, x: Array, scale_shape: Any) -> Array:
    rows = x.reshape(*scale_shape[:-1], as_rows(x.shape, scale_shape)[1])
    return xp.amax(fp8.tiled(xp, rows, (1, BLOCK)), (-3, -1)).reshape(scale_shape)


def _spread(xp: Any, scales: Array, shape: Any) -> Array:
    return xp.repeat(scales, BLOCK, -1)[..., : as_rows(shape, scales.shape)[1]].reshape(shape)
