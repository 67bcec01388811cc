// A processor with AVX512-BF16, after Intel's manual. The variable PROCESSOR names a way to differ from that.
#include "emulation.h"

#include <cmath>
#include <cstdlib>
#include <cstring>

#include "fpmix/lanes.h"

namespace emulation {
namespace {

bool is(const char* kind) {
  const char* processor = std::getenv("PROCESSOR");
  return processor && !std::strcmp(processor, kind);
}

float upper(uint32_t pair) { return fpmix::reinterpret<float>(pair & 0xffff0000u); }
float lower(uint32_t pair) { return fpmix::reinterpret<float>(pair << 16); }

// The kernels' floating-point mode supplies the manual's rounding and flushing.
float as_documented(float sum, uint32_t a, uint32_t b) {
  return std::fma(lower(a), lower(b), std::fma(upper(a), upper(b), sum));
}

float lower_first(float sum, uint32_t a, uint32_t b) { return as_documented(sum, a << 16 | a >> 16, b << 16 | b >> 16); }

float rounding_once(float sum, uint32_t a, uint32_t b) {
  return float(double(sum) + double(upper(a)) * upper(b) + double(lower(a)) * lower(b));
}

float keeping_subnormals(float sum, uint32_t a, uint32_t b) {
  const uint32_t mode = _mm_getcsr();
  _mm_setcsr(mode & ~0x8040u);
  // Volatile, or the compiler could move the arithmetic past a change of mode.
  volatile float kept = sum;
  kept = as_documented(kept, a, b);
  _mm_setcsr(mode);
  return kept;
}

float saturating(float sum, uint32_t a, uint32_t b) {
  const float result = as_documented(sum, a, b);
  const bool overflowed = std::isinf(result) && std::isfinite(sum + 0 * upper(a) + 0 * upper(b) + 0 * lower(a) + 0 * lower(b));
  return overflowed ? std::nextafter(result, 0.0f) : result;
}

float losing_nans(float sum, uint32_t a, uint32_t b) {
  const float result = as_documented(sum, a, b);
  return std::isnan(result) ? sum : result;
}

}  // namespace

thread_local int64_t pair_products = 0;

bool has(const char* feature) { return !is("without bf16") || std::strcmp(feature, "avx512bf16"); }

bool made_by(const char* vendor) { return !std::strcmp(vendor, is("intel") ? "intel" : "amd"); }

Floats cvtph_ps(__m256i halves) {
  const __m256 parts[] = {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)), _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
  Floats values;
  std::memcpy(&values, parts, sizeof values);
  return values;
}

Floats fmadd_ps(Floats a, Floats b, Floats sum) {
  for (int lane = 0; lane < 16; ++lane) sum[lane] = std::fma(a[lane], b[lane], sum[lane]);
  return sum;
}

Floats dpbf16_ps(Floats sum, Words a, Words b) {
  static const auto add = is("lower first")          ? lower_first
                          : is("rounding once")      ? rounding_once
                          : is("keeping subnormals") ? keeping_subnormals
                          : is("saturating")         ? saturating
                          : is("losing NaNs")        ? losing_nans
                                                     : as_documented;
  ++pair_products;
  for (int lane = 0; lane < 16; ++lane) sum[lane] = add(sum[lane], a[lane], b[lane]);
  return sum;
}

}  // namespace emulation
