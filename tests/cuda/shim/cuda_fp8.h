// The FP8 conversions that the kernels use.
#pragma once

#include <atomic>

#include "cuda_fp16.h"

enum __nv_saturation_t { __NV_SATFINITE = 1 };
enum __nv_fp8_interpretation_t { __NV_E4M3, __NV_E5M2 };

// Lets a test see which path a kernel took.
__attribute__((visibility("default"))) inline std::atomic<bool> shim_converted_fp8;

namespace shim {
inline Format fp8_format(__nv_fp8_interpretation_t interpretation) {
  shim_converted_fp8.store(true, std::memory_order_relaxed);
  return interpretation == __NV_E4M3 ? kE4M3 : kE5M2;
}
}  // namespace shim

inline uint16_t __nv_cvt_float2_to_fp8x2(float2 pair, __nv_saturation_t, __nv_fp8_interpretation_t interpretation) {
  const shim::Format format = shim::fp8_format(interpretation);
  return uint16_t(shim::narrowed(pair.x, format, true) | shim::narrowed(pair.y, format, true) << 8);
}

inline __half2_raw __nv_cvt_fp8x2_to_halfraw2(uint16_t codes, __nv_fp8_interpretation_t interpretation) {
  const shim::Format format = shim::fp8_format(interpretation);
  return {uint16_t(shim::convert(codes & 0xff, format, shim::kF16)), uint16_t(shim::convert(codes >> 8, format, shim::kF16))};
}
