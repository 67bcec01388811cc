"""Unscaling, norms, clipping and the scale's rule."""

from collections.abc import Callable, Sequence

from fpmix_kernels.arrays import A, Namespace
from fpmix_kernels.gradient_check import GradientCheck
from fpmix_kernels.scale_rule import LARGEST_SCALE, SMALLEST_SCALE, ScalerState, replaced


def widened(xp: Namespace[A], x: A) -> A:
    """Half precision as float32; anything wider as it is."""
    return xp.astype(x, xp.float32) if x.dtype in (xp.float16, xp.bfloat16) else x


def scaled(xp: Namespace[A], x: A, scale: A) -> A:
    """`x * scale`, in float32 at least: a half-precision loss would overflow."""
    x = widened(xp, x)
    return x * xp.astype(scale, x.dtype)


def inverse_scale(xp: Namespace[A], scale: A) -> A:
    """NaN for an unusable scale: a reciprocal of zero would pass for a clean step of zero gradients."""
    inverse = 1.0 / scale
    if xp.__name__ == "jax.numpy":
        inverse = rounded_exactly(xp, scale, inverse)
    return xp.where((scale >= SMALLEST_SCALE) & (scale <= LARGEST_SCALE), inverse, xp.nan)


def rounded_exactly(xp: Namespace[A], x: A, inverse: A) -> A:
    """`1 / x`, from an `inverse` that may be a few places off, as XLA's is on a GPU."""
    divisor, bits = (x.view(xp.int32) & 0x7FFFFF) | 0x800000, inverse.view(xp.int32)
    nearby = xp.stack([bits + places for places in range(-4, 5)])
    # The mantissas' product should be a high power of two, so its low 32 bits are its error.
    is_nearest = 2 * xp.abs(divisor * ((nearby & 0x7FFFFF) | 0x800000)) <= divisor
    corrections = xp.where(is_nearest, nearby.view(xp.float32) - bits.view(xp.float32), 0.0)
    # XLA computes a sum once. A chain of cheap steps it would copy into the loop of every gradient.
    return inverse + xp.sum(corrections, axis=0)


def flushed(xp: Namespace[A], x: A) -> A:
    """Subnormals as zeros of the same sign."""
    return xp.where(xp.abs(x) < xp.finfo(x.dtype).tiny, x * 0.0, x)


def product(xp: Namespace[A], x: A, factor: A) -> A:
    """`x * factor` as a processor that flushes subnormals computes it."""
    x = flushed(xp, widened(xp, x))
    factor = xp.astype(factor, x.dtype)
    # Judged on twice the product: a subnormal result has fewer digits, and may round up to normal.
    underflows = xp.abs(x * (factor + factor)) < 2 * float(xp.finfo(x.dtype).tiny)
    # Not `x * 0.0`: the compiler would merge the two products, then contract that with a later sum.
    return xp.where(underflows, xp.copysign(xp.zeros_like(x), x), x * factor)


def unscale(xp: Namespace[A], grads: Sequence[A], scale: A, add_to: Sequence[A] | None, add_scale: A) -> list[A]:
    """`grad / scale + add_to / add_scale` for each real gradient."""
    inverse = inverse_scale(xp, scale)
    results = [product(xp, grad, inverse) for grad in grads]
    if add_to is None:
        return results
    inverse = inverse_scale(xp, add_scale)
    return [flushed(xp, x + product(xp, a, inverse)) for x, a in zip(results, add_to, strict=True)]


def measure(xp: Namespace[A], arrays: Sequence[A], like: A) -> tuple[A, A]:
    """Whether any value is non-finite, and the L2 norm of all. `like` is a float32 scalar."""
    parts = [root_of_squares(xp, widened(xp, x), xp.max, xp.sum) for x in arrays if 0 not in x.shape]
    if not parts:
        return xp.zeros_like(like, dtype=xp.bool), xp.zeros_like(like)
    flags = [~xp.isfinite(root) for root, _ in parts]
    return merge(xp, flags, [xp.astype(root * unit, xp.float32) for root, unit in parts])


def merge(xp: Namespace[A], flags: Sequence[A], norms: Sequence[A]) -> tuple[A, A]:
    """The overflow flag and norm of a whole, from those of its parts."""
    if len(flags) == 1:
        return flags[0], norms[0]
    return xp.any(xp.stack(list(flags))), merged_norm(xp, xp.stack(list(norms)), xp.max, xp.sum)


def merged_norm(xp: Namespace[A], norms: A, largest: Callable[[A], A], total: Callable[[A], A]) -> A:
    """The norm of norms. The two reductions may run over an array or across devices."""
    root, unit = root_of_squares(xp, norms, largest, total)
    return root * unit


def root_of_squares(xp: Namespace[A], x: A, largest: Callable[[A], A], total: Callable[[A], A]) -> tuple[A, A]:
    """The norm as `root * unit`, where `root` is finite exactly if all of `x` is."""
    # In units of the largest value no square overflows. A NaN that the maximum loses is in the sum.
    tiny = float(xp.finfo(x.dtype).tiny)
    unit = xp.clip(largest(xp.abs(x)), tiny, 1 / tiny)
    relative = x * (1.0 / unit)
    return xp.sqrt(total(relative * relative)), unit


def clip_factor(xp: Namespace[A], norm: A, max_norm: A) -> A:
    """What gradients of norm `norm` are multiplied by. Both arguments are float32 scalars."""
    return xp.where(norm + 1e-6 <= max_norm, 1.0, max_norm / (norm + 1e-6))


def clipped(xp: Namespace[A], check: GradientCheck[A], max_norm: A) -> GradientCheck[A]:
    """The check, with a further clip in its factor."""
    factor = check.factor * clip_factor(xp, check.norm * check.factor, max_norm)
    # torch 2.11 cannot carry what `_replace` makes out of a compiled function.
    return GradientCheck(check.scale, factor, check.found_inf, check.norm)


def update_scale(
    xp: Namespace[A],
    state: ScalerState,
    found_inf: A,
    *,
    growth_factor: float,
    backoff_factor: float,
    min_scale: float,
    max_scale: float,
    growth_interval: int,
    hysteresis: int,
    dynamic: int,
) -> ScalerState:
    """One step of the rule; the keywords are `scale_rule.kernel_arguments`."""
    scale = state.loss_scale
    patience = xp.where(found_inf, xp.clip(state.hysteresis_tracker - 1, 0, None), state.hysteresis_tracker)
    backs_off = found_inf & (patience == 0)
    grows = ~found_inf & (state.growth_tracker >= growth_interval - 1)
    if dynamic:
        # A limit only stops movement: a scale already beyond it stays where it is.
        lowered = xp.minimum(scale, xp.clip(scale * backoff_factor, min_scale, None))
        raised = xp.maximum(scale, xp.clip(scale * growth_factor, None, max_scale))
        scale = xp.where(backs_off, lowered, xp.where(grows, raised, scale))
    return replaced(
        state,
        loss_scale=xp.clip(scale, None, LARGEST_SCALE),
        growth_tracker=xp.where(found_inf | grows, 0, state.growth_tracker + 1),
        hysteresis_tracker=xp.where(grows, hysteresis, patience),
        found_inf=found_inf,
        skipped_steps=state.skipped_steps + xp.astype(found_inf, xp.int32),
        consecutive_skips=xp.where(found_inf, state.consecutive_skips + 1, 0),
    )


def p_norm(xp: Namespace[A], x: A, p: float) -> A:
    """The p-norm of a non-empty array. In units of its largest value, no power overflows."""
    x = xp.abs(widened(xp, x))
    largest = xp.max(x)
    if p == float("inf"):
        return largest
    unit = xp.clip(largest, float(xp.finfo(x.dtype).tiny), None)
    return xp.sum((x / unit) ** p) ** (1 / p) * unit
