// The arithmetic of Adam, of its low-bit moments, and of stochastic rounding.
//
// In a block of kAdamBlock values with scales `v_scale` and `m_scale`:
//   sqrt(v) = v_scale * (v_code / levels)^2      m = m_scale * (m_code / 127) * sqrt(v)
// The square gives sqrt(v) the range that a linear code lacks. Storing m relative to sqrt(v) makes a
// rounding error the same share of every element's step, whatever the gradients beside it.
#pragma once

#include "fpmix/abi.h"
#include "fpmix/half.h"
#include "fpmix/scaling.h"
#include "fpmix/shapes.h"

namespace fpmix {

constexpr int kAdamBlock = 128;
constexpr float kMLevels = 127;

FPMIX_INLINE float v_levels(int64_t v_type) { return v_type == FPMIX_U8 ? 255.0f : 32767.0f; }

// Returns an item's count of blocks. Without scales, rows do not matter, so it gets one long row.
FPMIX_INLINE int64_t arrange_blocks(fpmix_adam_item& item) {
  if (item.v_type == FPMIX_F32 && item.grad_type != FPMIX_E4M3) item.columns *= item.rows, item.rows = 1;
  return item.rows * divide_up(item.columns, kAdamBlock);
}

// A bijection in which each input bit affects every output bit: the finaliser of MurmurHash3.
template <class B>
FPMIX_INLINE B mixed(B x) {
  x = (x ^ (x >> 16)) * 0x85ebca6bu;
  x = (x ^ (x >> 13)) * 0xc2b2ae35u;
  return x ^ (x >> 16);
}

constexpr uint32_t kGolden = 0x9e3779b9u;

// An element's random bits. The low half rounds its weight, the high half m, and a remix v.
template <class B>
FPMIX_INLINE B noise_of(B element, uint32_t key) {
  return mixed(element * kGolden + key);
}

// The top kCount bits, as a fraction in [0, 1).
template <class F, int kCount>
FPMIX_INLINE F fraction(Bits<F> noise) {
  return convert<F>(reinterpret<Ints<F>>(noise >> (32 - kCount))) * (1.0f / (1 << kCount));
}

// `x`, from 0 to 2^31, rounded up with the probability of its fractional part.
template <class F>
FPMIX_INLINE F whole(F x, F chance) {
  const F below = convert<F>(convert<Ints<F>>(x));
  return chance < x - below ? below + 1.0f : below;
}

template <class F>
FPMIX_INLINE F with_sign_of(F magnitude, F x) {
  return reinterpret<F>(bits_of(magnitude) | (bits_of(x) & kSignBit));
}

template <class F>
FPMIX_INLINE F absolute(F x) {
  return reinterpret<F>(bits_of(x) & ~kSignBit);
}

// `x` rounded at random to one of its two neighbours in a 16-bit type.
template <int kType, class F>
FPMIX_INLINE F rounded_at_random(F x, Bits<F> noise) {
  if constexpr (kType == FPMIX_BF16) {
    return x != x ? x : reinterpret<F>((bits_of(x) + (noise & 0xffffu)) & 0xffff0000u);
  } else {
    const F magnitude = absolute(x) < 65536.0f ? absolute(x) : splat<F>(65536.0f);
    const Bits<F> place = larger(bits_of(magnitude) & kInfinityBits, splat<Bits<F>>(113u << 23)) - (10u << 23);
    const F places = whole(magnitude * reinterpret<F>((254u << 23) - place), fraction<F, 16>(noise << 16));
    return x != x ? x : with_sign_of(places * reinterpret<F>(place), x);
  }
}

// What is the same for all of one parameter's elements in one step.
struct AdamStep {
  float inverse, factor, coupled_decay, m_rate, v_rate, of_m, of_grad, v_correction, eps, eps_root, decay, lr;
  uint32_t key;
};

// 1 - (1 - rate)^count. By squaring, since pow differs between libraries.
FPMIX_INLINE double bias(float rate, uint32_t count) {
  double power = 1;
  for (double base = 1.0 - rate; count; count >>= 1, base *= base) power *= count & 1 ? base : 1.0;
  return 1 - power;
}

FPMIX_INLINE AdamStep adam_step(const fpmix_adam_item& item, float scale, float factor, int32_t seed) {
  const float* settings = item.settings;
  const uint32_t count = uint32_t(*item.steps_taken) + 1;
  const float m_rate = settings[FPMIX_M_RATE], v_rate = settings[FPMIX_V_RATE];
  const bool nesterov = item.flags & FPMIX_NESTEROV;
  return {inverse_scale(scale),
          item.flags & FPMIX_MAXIMIZE ? -factor : factor,
          item.flags & FPMIX_COUPLED ? settings[FPMIX_DECAY] : 0.0f,
          m_rate,
          v_rate,
          float(nesterov ? (1.0 - m_rate) / bias(m_rate, count + 1) : 1 / bias(m_rate, count)),
          float(nesterov ? m_rate / bias(m_rate, count) : 0.0),
          float(1 / sqrt(bias(v_rate, count))),
          settings[FPMIX_EPS],
          settings[FPMIX_EPS_ROOT],
          item.flags & FPMIX_DECOUPLED ? settings[FPMIX_DECAY] : 0.0f,
          settings[FPMIX_LR],
          mixed(mixed(mixed(uint32_t(seed) + kGolden) + count) + uint32_t(item.index)) +
              (item.first ? uint32_t(*item.first) * kGolden : 0)};
}

template <class F>
FPMIX_INLINE void average_in(const AdamStep& step, F grad, F& m, F& v) {
  // From the rates alone: as float32, beta and 1 - beta would not add up to 1.
  m = (m - m * step.m_rate) + grad * step.m_rate;
  v = (v - v * step.v_rate) + grad * grad * step.v_rate;
}

template <class F>
FPMIX_INLINE F moved_weight(const AdamStep& step, F weight, F direction) {
  return weight - (direction + weight * step.decay) * step.lr;
}

// A step has three parts: these two, and sqrt(v) between them. Returns the gradient as Adam sees it.
template <class F>
FPMIX_INLINE F update_moments(const AdamStep& step, F grad, F weight, F& m, F& v) {
  grad = unscaled(grad, step.inverse) * step.factor + weight * step.coupled_decay;
  // A larger one's square would be inf, which would freeze the weight for good.
  grad = larger(splat<F>(-0x1p63f), smaller(splat<F>(0x1p63f), grad));
  average_in(step, grad, m, v);
  return grad;
}

template <class F>
FPMIX_INLINE F updated_weight(const AdamStep& step, F grad, F weight, F m, F sqrt_v) {
  F size = sqrt_v * step.v_correction;
  if (step.eps_root != 0) size = root(size * size + step.eps_root);
  size += step.eps;
  const F direction = size == 0.0f ? F{} : (m * step.of_m + grad * step.of_grad) / size;
  return moved_weight(step, weight, direction);
}

// What a block's codes are multiplied by, and what its values are multiplied by to become codes.
FPMIX_INLINE float v_unit(float v_scale, float levels) { return v_scale / (levels * levels); }
FPMIX_INLINE float m_unit(float m_scale) { return m_scale / kMLevels; }
FPMIX_INLINE float per_unit(float unit) { return unit > 0 ? 1 / unit : 0.0f; }

template <class F>
FPMIX_INLINE F decode_sqrt_v(F code, float unit) {
  return code * code * unit;
}

// The code at or below sqrt(v). `squared` is sqrt(v) times per_unit.
template <class F>
FPMIX_INLINE F code_below(F squared, float levels) {
  return convert<F>(convert<Ints<F>>(smaller(root(squared), splat<F>(levels - 1))));
}

template <class B>
FPMIX_INLINE B noise_for_v(B noise) {
  return mixed(noise + kGolden);
}

template <class F>
FPMIX_INLINE F chance_for_v(Bits<F> noise) {
  return fraction<F, 24>(noise_for_v(noise));
}

template <class F>
FPMIX_INLINE F fourth_power(F x) {
  return (x * x) * (x * x);
}

// That code or the next: unbiased in v, and never zero for a positive value.
template <class F>
FPMIX_INLINE F encode_sqrt_v(F sqrt_v, F squared, F below, F chance) {
  const F above = below + 1.0f, low = fourth_power(below), high = fourth_power(above);
  const F code = chance * (high - low) < squared * squared - low ? above : below;
  return sqrt_v > 0.0f ? larger(code, splat<F>(1.0f)) : F{};
}

// m relative to sqrt(v) as it was stored.
template <class F>
FPMIX_INLINE F relative_m(F m, F sqrt_v) {
  return sqrt_v > 0.0f ? m / sqrt_v : F{};
}

template <class F>
FPMIX_INLINE F encode_m(F relative, float per_unit, Bits<F> noise) {
  return with_sign_of(whole(smaller(absolute(relative) * per_unit, splat<F>(kMLevels)), fraction<F, 16>(noise)), relative);
}

}  // namespace fpmix
