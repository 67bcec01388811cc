// The bf16 conversion that the kernels use.
#pragma once

#include "narrow_floats.h"

struct alignas(4) __nv_bfloat162_raw {
  uint16_t x, y;
};

inline __nv_bfloat162_raw __floats2bfloat162_rn(float x, float y) {
  return {shim::narrowed(x, shim::kBf16), shim::narrowed(y, shim::kBf16)};
}
