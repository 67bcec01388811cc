// PTX's `cvt` between float32 and narrower floats, from the formats' definitions. It shares nothing with fp8.h or half.h.
//
// It uses integers alone, because the kernels run with subnormals flushed and these conversions do not flush them.
#pragma once

#include <stdint.h>
#include <string.h>

namespace shim {

struct Format {
  int exponent_bits, mantissa_bits;
  uint32_t largest;  // the code of the largest finite value
  bool has_infinity;

  constexpr int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  constexpr uint32_t sign() const { return 1u << (exponent_bits + mantissa_bits); }
  constexpr uint32_t infinity() const { return largest + 1; }
  constexpr uint32_t nan() const { return sign() - 1; }
};

constexpr Format kF32 = {8, 23, 0x7f7fffff, true}, kF16 = {5, 10, 0x7bff, true}, kBf16 = {8, 7, 0x7f7f, true};
constexpr Format kE4M3 = {4, 3, 0x7e, false}, kE5M2 = {5, 2, 0x7b, true};

// Rounds to nearest even. With `saturate`, which is PTX's .satfinite, overflow and infinity give the largest finite value.
inline uint32_t convert(uint32_t code, Format from, Format to, bool saturate = false) {
  const uint32_t sign = code & from.sign() ? to.sign() : 0, magnitude = code & (from.sign() - 1);
  const uint32_t too_large = sign | (saturate ? to.largest : to.infinity());
  if (from.has_infinity && magnitude == from.infinity()) return too_large;
  if (magnitude > from.largest) return to.nan();
  if (magnitude == 0) return sign;

  // The value is significand * 2^place.
  const int field = magnitude >> from.mantissa_bits, one = 1 << from.mantissa_bits;
  const uint64_t significand = field ? magnitude % one + one : magnitude;
  const int place = (field ? field : 1) - from.bias() - from.mantissa_bits;

  const int lowest = 1 - to.bias(), leading = place + 63 - __builtin_clzll(significand);
  const int exponent = leading < lowest ? lowest : leading, dropped = exponent - to.mantissa_bits - place;
  if (dropped > 32) return sign;
  uint64_t steps = dropped > 0 ? significand >> dropped : significand << -dropped;
  if (dropped > 0) {
    const uint64_t rest = significand - (steps << dropped), half = uint64_t(1) << (dropped - 1);
    steps += rest > half || (rest == half && steps % 2);
  }
  const uint64_t rounded = (uint64_t(exponent - lowest) << to.mantissa_bits) + steps;
  return rounded > to.largest ? too_large : sign | uint32_t(rounded);
}

inline uint16_t narrowed(float x, Format to, bool saturate = false) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  return uint16_t(convert(bits, kF32, to, saturate));
}

inline float widened(uint16_t code, Format from) {
  const uint32_t bits = convert(code, from, kF32);
  float x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

}  // namespace shim
