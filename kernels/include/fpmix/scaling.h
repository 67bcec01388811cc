// The arithmetic of loss scaling.
#pragma once

#include "fpmix/abi.h"
#include "fpmix/lanes.h"

namespace fpmix {

constexpr float kSmallestScale = 0x1p-126f;
constexpr float kLargestScale = 0x1p126f;

// NaN for an unusable scale: a reciprocal of zero would pass for a clean step of zero gradients.
FPMIX_INLINE float inverse_scale(float scale) {
  const bool usable = scale >= kSmallestScale && scale <= kLargestScale;
  return usable ? 1.0f / scale : reinterpret<float>(kNanBits);
}

template <class F, class T>
FPMIX_INLINE F unscaled(F grad, T inverse) {
  return grad * inverse;
}

template <class F, class T>
FPMIX_INLINE F unscaled_sum(F grad, T inverse, F add_to, T add_inverse) {
  return unscaled(grad, inverse) + unscaled(add_to, add_inverse);
}

// Moves `scale` to `target` but not past `limit`. A scale already past it stays where it is.
FPMIX_INLINE float raised(float scale, float target, float limit) {
  return target <= limit ? target : (scale > limit ? scale : limit);
}
FPMIX_INLINE float lowered(float scale, float target, float limit) {
  return -raised(-scale, -target, -limit);
}

FPMIX_INLINE void update_scale(float& scale, int32_t* counters, bool found_inf,
                               const fpmix_scale_rule& rule) {
  int32_t& clean = counters[FPMIX_GROWTH_TRACKER];
  int32_t& patience = counters[FPMIX_HYSTERESIS_TRACKER];
  float next = scale;
  if (found_inf) {
    clean = 0;
    patience = patience > 0 ? patience - 1 : 0;
    if (patience == 0) next = lowered(scale, scale * float(rule.backoff_factor), float(rule.min_scale));
  } else if (clean >= rule.growth_interval - 1) {
    clean = 0;
    patience = int32_t(rule.hysteresis);
    next = raised(scale, scale * float(rule.growth_factor), float(rule.max_scale));
  } else {
    ++clean;
  }
  if (rule.dynamic) scale = next;
  if (scale > kLargestScale) scale = kLargestScale;
  counters[FPMIX_SKIPPED_STEPS] += found_inf;
  counters[FPMIX_CONSECUTIVE_SKIPS] = found_inf ? counters[FPMIX_CONSECUTIVE_SKIPS] + 1 : 0;
}

}  // namespace fpmix
