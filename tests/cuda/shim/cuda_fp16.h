// The fp16 conversions that the kernels use.
#pragma once

#include "cuda_runtime.h"
#include "narrow_floats.h"

struct alignas(4) __half2_raw {
  uint16_t x, y;
};

inline float2 __half22float2(__half2_raw pair) { return {shim::widened(pair.x, shim::kF16), shim::widened(pair.y, shim::kF16)}; }

inline __half2_raw __floats2half2_rn(float x, float y) { return {shim::narrowed(x, shim::kF16), shim::narrowed(y, shim::kF16)}; }
