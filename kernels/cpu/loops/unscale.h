// The inner loop of unscale.
#pragma once

#include "fpmix/scaling.h"
#include "simd.h"

namespace fpmix {
namespace {

// Element i adds its square to sum i % kSums at any vector width, so every instruction set gives
// the same norm.
constexpr int kSums = 16;

template <int kGrad, int kAdd, int kOut>
double unscale_run(const char* grad, const char* add_to, char* out, int64_t size, float inverse,
                   float add_inverse) {
  Doubles sums[2 * kSums / kLanes] = {};
  const auto group = [&](const char* g, const char* a, char* o) __attribute__((always_inline)) {
#pragma GCC unroll 4
    for (int v = 0; v < kSums / kLanes; ++v) {
      Floats x = load<kGrad>(g + v * kLanes * kBytes<kGrad>);
      if constexpr (kAdd == FPMIX_NONE) x = unscaled(x, inverse);
      else x = unscaled_sum(x, inverse, load<kAdd>(a + v * kLanes * kBytes<kAdd>), add_inverse);
      if constexpr (kOut != FPMIX_NONE) x = store<kOut>(o + v * kLanes * kBytes<kOut>, x);
      Doubles low, high;
      to_doubles(x, low, high);
      sums[2 * v] = add_exact_product(sums[2 * v], low, low);
      sums[2 * v + 1] = add_exact_product(sums[2 * v + 1], high, high);
    }
  };

  for (; size >= kSums; size -= kSums) {
    prefetch(grad);
    if constexpr (kAdd != FPMIX_NONE) prefetch(add_to);
    group(grad, add_to, out);
    grad += kSums * kBytes<kGrad>;
    add_to += kSums * kBytes<kAdd>;
    out += kSums * kBytes<kOut>;
  }
  if (size > 0) {
    // The tail goes through zero-padded copies, so that nothing past a buffer is touched.
    char g[4 * kSums] = {}, a[4 * kSums] = {}, o[4 * kSums];
    memcpy(g, grad, size * kBytes<kGrad>);
    if constexpr (kAdd != FPMIX_NONE) memcpy(a, add_to, size * kBytes<kAdd>);
    group(g, a, o);
    if constexpr (kOut != FPMIX_NONE) memcpy(out, o, size * kBytes<kOut>);
  }

  double total = 0;
  for (const Doubles& sum : sums) {
    for (int lane = 0; lane < kLanes / 2; ++lane) total += sum[lane];
  }
  return total;
}

double unscale_chunk(const fpmix_unscale_item& item, int64_t begin, int64_t end, float inverse,
                     float add_inverse) {
  return dispatch_float(item.grad_type, [&](auto g) {
    return dispatch<FPMIX_NONE, FPMIX_F32, FPMIX_F16, FPMIX_BF16>(item.add_type, [&](auto a) {
      return dispatch<FPMIX_NONE, FPMIX_F32, FPMIX_BF16>(item.out_type, [&](auto o) {
        constexpr int kGrad = decltype(g)::value, kAdd = decltype(a)::value, kOut = decltype(o)::value;
        return unscale_run<kGrad, kAdd, kOut>(static_cast<const char*>(item.grad) + begin * kBytes<kGrad>,
                                              static_cast<const char*>(item.add_to) + begin * kBytes<kAdd>,
                                              static_cast<char*>(item.out) + begin * kBytes<kOut>,
                                              end - begin, inverse, add_inverse);
      });
    });
  });
}

}  // namespace
}  // namespace fpmix
