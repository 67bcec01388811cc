// The arithmetic of FP8: scales, and conversions of one value.
#pragma once

#include "fpmix/abi.h"
#include "fpmix/lanes.h"

namespace fpmix {

// Both formats' largest value is 1.75 * 2^kTop.
template <int kFormat>
struct Fp8 {
  static constexpr bool kE4M3 = kFormat == FPMIX_E4M3;
  static constexpr uint32_t kMantissa = kE4M3 ? 3 : 2;
  static constexpr int32_t kTop = kE4M3 ? 8 : 15;
  static constexpr int32_t kBottom = kE4M3 ? -6 : -14;  // the exponent of the smallest normal
  static constexpr float kLargest = kE4M3 ? 448.0f : 57344.0f;
  // What the result of fp8_as_f16 must be multiplied by.
  static constexpr float kFromF16 = kE4M3 ? 256.0f : 1.0f;
};

// As integers, magnitudes keep their order and NaN comes last, so a maximum cannot lose one.
template <class F>
FPMIX_INLINE Bits<F> magnitude_bits(F x) {
  return bits_of(x) & ~kSignBit;
}

constexpr uint32_t kSmallestNormalBits = 1u << 23;

// The smallest power of two that brings the magnitude `amax` within the format's range.
FPMIX_INLINE float scale_for(uint32_t amax, int64_t format) {
  if (amax >= kInfinityBits) return reinterpret<float>(kNanBits);
  if (amax < kSmallestNormalBits) return 1.0f;
  const int32_t top = format == FPMIX_E4M3 ? Fp8<FPMIX_E4M3>::kTop : Fp8<FPMIX_E5M2>::kTop;
  // The addition carries into the exponent if the mantissa exceeds 1.75.
  return reinterpret<float>(larger(int32_t((amax + 0x1fffffu) >> 23) - top, 1) << 23);
}

// The scale if it is a power of two from 2^-126 to 2^126, else NaN.
FPMIX_INLINE float checked_scale(float scale) {
  const bool usable = !(bits_of(scale) & 0x7fffffu) && scale >= 0x1p-126f && scale <= 0x1p126f;
  return usable ? scale : reinterpret<float>(kNanBits);
}

// 1 / scale, for a result of scale_for or checked_scale.
FPMIX_INLINE float inverse_of_power(float scale) {
  return scale != scale ? scale : reinterpret<float>(2 * bits_of(1.0f) - bits_of(scale));
}

// The code of |x|, rounded to nearest even and saturated. It is meaningless for NaN.
template <int kFormat, class F>
FPMIX_INLINE Bits<F> fp8_magnitude(F x) {
  using Format = Fp8<kFormat>;
  constexpr uint32_t kDropped = 23 - Format::kMantissa, kBottom = uint32_t(127 + Format::kBottom) << 23;
  const Bits<F> magnitude = smaller(magnitude_bits(x), bits_of(splat<F>(Format::kLargest)));
  const Bits<F> exponent = larger(magnitude & kInfinityBits, splat<Bits<F>>(kBottom));
  // The last place of this float is the code's, so adding it rounds. Its low bits hold the code's exponent.
  const Bits<F> carrier = exponent + (exponent >> kDropped) + ((kDropped << 23) - (kBottom >> kDropped));
  return bits_of(reinterpret<F>(magnitude) + reinterpret<F>(carrier)) & 0x7fu;
}

constexpr uint32_t kFp8Nan = 0x7f;

// The code of x * inverse: rounded to nearest even, saturated if x is finite, and otherwise NaN.
template <int kFormat, class F>
FPMIX_INLINE Bits<F> encode_fp8(F x, F inverse) {
  const Bits<F> code = fp8_magnitude<kFormat>(x * inverse);
  const F poison = (x - x) * inverse;
  return (poison != poison ? splat<Bits<F>>(kFp8Nan) : code) | ((bits_of(x) >> 31) << 7);
}

// The fp16 code with an FP8 code's sign, exponent field and mantissa. `high` has that code in the
// upper byte of each signed 16-bit lane.
template <int kFormat, class S>
FPMIX_INLINE S fp8_as_f16(S high) {
  if constexpr (kFormat == FPMIX_E5M2) return high;
  const S moved = (high >> 1) & int16_t(0xbfff);
  // Only e4m3's NaN, all ones, carries into the top bit of fp16's exponent.
  return moved | (((moved & int16_t(0x3fff)) + int16_t(0x80)) & int16_t(0x4000));
}

template <int kFormat, class F>
FPMIX_INLINE F dequantized(F as_f16, F scale) {
  // In this order: 256 times a large scale would overflow.
  return (kFormat == FPMIX_E4M3 ? as_f16 * Fp8<kFormat>::kFromF16 : as_f16) * scale;
}

}  // namespace fpmix
