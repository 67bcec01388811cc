// Conversions between float32 and the 16-bit formats. A code sits in the low half of its lane.
#pragma once

#include "fpmix/lanes.h"

namespace fpmix {

template <class F>
FPMIX_INLINE F decode_bf16(Bits<F> code) {
  return reinterpret<F>(code << 16);
}

// Rounds to nearest even.
template <class F>
FPMIX_INLINE Bits<F> encode_bf16(F x) {
  const Bits<F> bits = bits_of(x);
  const Bits<F> rounded = bits + 0x7fffu + ((bits >> 16) & 1u);
  return (x != x ? splat<Bits<F>>(kNanBits) : rounded) >> 16;
}

template <class F>
FPMIX_INLINE F decode_f16(Bits<F> code) {
  const Bits<F> magnitude = (code & 0x7fffu) << 13;
  const Bits<F> exponent = code & 0x7c00u;
  const Bits<F> normal = magnitude + (112u << 23);
  // A subnormal is read with an implicit one at 2^-14, which is then taken away again.
  const Bits<F> subnormal = bits_of(reinterpret<F>(magnitude + (113u << 23)) - 0x1p-14f);
  const Bits<F> finite = exponent == 0u ? subnormal : normal;
  const Bits<F> value = exponent == 0x7c00u ? magnitude | kInfinityBits : finite;
  return reinterpret<F>(value | ((code & 0x8000u) << 16));
}

// Rounds to nearest even.
template <class F>
FPMIX_INLINE Bits<F> encode_f16(F x) {
  const Bits<F> bits = bits_of(x) & ~kSignBit;
  const F magnitude = reinterpret<F>(bits);
  const Bits<F> normal = (bits - (112u << 23) + 0xfffu + ((bits >> 13) & 1u)) >> 13;
  // The last place of 0.5 is that of a subnormal, so the addition rounds.
  const Bits<F> subnormal = bits_of(magnitude + 0.5f) & 0x7ffu;
  const Bits<F> finite = magnitude < 0x1p-14f ? subnormal : normal;
  const Bits<F> special = x != x ? splat<Bits<F>>(0x7e00u) : splat<Bits<F>>(0x7c00u);
  return (magnitude < 65520.0f ? finite : special) | ((bits_of(x) & kSignBit) >> 16);
}

}  // namespace fpmix
