// What lets one element function serve CUDA, as `float`, and the CPU, as a vector of floats.
//
// Element functions assume that the caller flushes float32 subnormals, and that the compiler
// contracts no multiply-add. They have internal linkage because the CPU build compiles them for
// several instruction sets, and the linker must not swap one copy for another.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define FPMIX_INLINE static __host__ __device__ __forceinline__
#else
#define FPMIX_INLINE static inline __attribute__((always_inline))
#endif

namespace fpmix {

// The integer types with as many lanes as F.
template <class F>
struct Lanes {
#ifndef __CUDACC__
  typedef uint32_t Bits __attribute__((vector_size(sizeof(F))));
  typedef int32_t Ints __attribute__((vector_size(sizeof(F))));
#endif
};
template <>
struct Lanes<float> {
  using Bits = uint32_t;
  using Ints = int32_t;
};
template <class F>
using Bits = typename Lanes<F>::Bits;
template <class F>
using Ints = typename Lanes<F>::Ints;

template <class To, class From>
FPMIX_INLINE To reinterpret(From from) {
  static_assert(sizeof(To) == sizeof(From), "sizes differ");
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class F>
FPMIX_INLINE Bits<F> bits_of(F x) {
  return reinterpret<Bits<F>>(x);
}

// `value` in every lane.
template <class V, class T>
FPMIX_INLINE V splat(T value) {
  return value - V{};
}

template <class V>
FPMIX_INLINE V larger(V a, V b) {
  return a > b ? a : b;
}

template <class V>
FPMIX_INLINE V smaller(V a, V b) {
  return a < b ? a : b;
}

// Converts each lane between float and integer, towards zero.
template <class To, class From>
FPMIX_INLINE To convert(From x) {
#ifndef __CUDACC__
  if constexpr (sizeof(From) > 4) return __builtin_convertvector(x, To);
  else
#endif
    return To(x);
}

template <class F>
FPMIX_INLINE F root(F x) {
  if constexpr (sizeof(F) == 4) {
    return sqrtf(x);
  } else {
    for (unsigned lane = 0; lane < sizeof(F) / 4; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
    return x;
  }
}

constexpr uint32_t kSignBit = 0x80000000u;
constexpr uint32_t kInfinityBits = 0x7f800000u;
constexpr uint32_t kNanBits = 0x7fc00000u;

}  // namespace fpmix
