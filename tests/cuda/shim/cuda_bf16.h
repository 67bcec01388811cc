// The bf16 conversion that the kernels use.
#pragma once

#include "narrow_floats.h"

struct alignas(4) __nv_bfloat162_raw {
  uint16_t x, y;
};

inline __nv_bfloat162_raw __floats2bfloat162_rn(float x, float y) {
  return {shim::narrowed(x, shim::kBf16), shim::narrowed(y, shim::kBf16)};
}

using __nv_bfloat162 = __nv_bfloat162_raw;

// Float32 rounds first, so a last bit may differ from a GPU's. The kernels ask only whether the result is finite.
inline __nv_bfloat162 __hfma2(__nv_bfloat162 a, __nv_bfloat162 b, __nv_bfloat162 c) {
  const auto wide = [](uint16_t code) { return shim::widened(code, shim::kBf16); };
  return __floats2bfloat162_rn(wide(a.x) * wide(b.x) + wide(c.x), wide(a.y) * wide(b.y) + wide(c.y));
}
