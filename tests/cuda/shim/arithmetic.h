// CUDA's intrinsics for arithmetic and votes, from their definitions in its manual. cuda_runtime.h includes this.
#pragma once

#include <fenv.h>
#include <math.h>

namespace shim {

// The rounded value or one of its neighbours, which is within the 2 ulp that the manual allows. The input picks which.
inline float approximately(double exact, float input) {
  uint32_t bits;
  memcpy(&bits, &input, sizeof bits);
  const float rounded = float(exact);
  const unsigned way = (bits * 2654435761u >> 16) % 3;
  return !isnormal(rounded) || way == 0 ? rounded : nextafterf(rounded, way == 1 ? INFINITY : -INFINITY);
}

inline float inverse_root(float x) { return approximately(1 / sqrt(double(x)), x); }

}  // namespace shim

// A macro, because a new C library has a function of this name.
#define rsqrtf shim::inverse_root

inline float __fdividef(float x, float y) { return shim::approximately(double(x) / y, y); }

inline float __saturatef(float x) { return x >= 1 ? 1 : x > 0 ? x : 0; }

inline float __fmaf_ru(float x, float y, float z) {
  // Volatile, so that the compiler keeps the operation between the changes of mode.
  volatile float value = x;
  fesetround(FE_UPWARD);
  value = fmaf(value, y, z);
  fesetround(FE_TONEAREST);
  return value;
}

inline uint32_t __dp2a_lo(uint32_t halves, uint32_t bytes, uint32_t sum) {
  return sum + halves % 65536 * (bytes % 256) + halves / 65536 * (bytes / 256 % 256);
}

// Lets a test see which path a kernel took: how many warps' votes have failed, and how many have passed.
__attribute__((visibility("default"))) inline std::atomic<int> shim_votes[2];

inline int __all_sync(unsigned mask, int predicate) {
  int all = predicate != 0;
  for (int distance = 16; distance; distance /= 2) all &= __shfl_xor_sync(mask, all, distance);
  if (threadIdx.x % 32 == 0) shim_votes[all].fetch_add(1, std::memory_order_relaxed);
  return all;
}
