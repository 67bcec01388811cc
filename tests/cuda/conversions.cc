// Prints a digest of each conversion's results. It is built twice, over CUDA's own headers and over the shim's.
//
// Every 8-bit and 16-bit code is tried. So is every float32 with the argument `all`, which takes minutes. Otherwise its
// low 13 bits, which no format keeps, take only the values around a tie and at the ends.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <vector>

namespace {

struct Digest {
  // All NaNs count as equal.
  void add(uint32_t code, uint32_t sign, uint32_t last_before_nan) {
    value = (value ^ ((code & (sign - 1)) > last_before_nan ? ~0u : code)) * 0x9e3779b97f4a7c15u;
    value ^= value >> 32;
  }
  void add(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    add(bits, 0x80000000u, 0x7f800000u);
  }
  void add(__half2_raw pair) { add(pair.x, 0x8000, 0x7c00), add(pair.y, 0x8000, 0x7c00); }
  void add(__nv_bfloat162_raw pair) { add(pair.x, 0x8000, 0x7f80), add(pair.y, 0x8000, 0x7f80); }
  void add_fp8(uint16_t pair, uint32_t last_before_nan) { add(pair & 0xff, 0x80, last_before_nan), add(pair >> 8, 0x80, last_before_nan); }
  void print(const char* name) const { std::printf("%s %016llx\n", name, static_cast<unsigned long long>(value)); }

  uint64_t value = 1;
};

float from_bits(uint32_t bits) {
  float x;
  memcpy(&x, &bits, sizeof x);
  return x;
}

}  // namespace

int main(int count, char** arguments) {
  Digest from_f16, from_e4m3, from_e5m2;
  for (uint32_t code = 0; code < 1 << 16; ++code) {
    __half2_raw halves;
    halves.x = uint16_t(code), halves.y = uint16_t(~code);
    const float2 pair = __half22float2(halves);
    from_f16.add(pair.x), from_f16.add(pair.y);
    from_e4m3.add(__nv_cvt_fp8x2_to_halfraw2(uint16_t(code), __NV_E4M3));
    from_e5m2.add(__nv_cvt_fp8x2_to_halfraw2(uint16_t(code), __NV_E5M2));
  }
  from_f16.print("from fp16"), from_e4m3.print("from e4m3"), from_e5m2.print("from e5m2");

  std::vector<uint32_t> lows = {0, 1, 0xfff, 0x1000, 0x1001, 0x1fff};
  if (count > 1 && !strcmp(arguments[1], "all")) {
    lows.clear();
    for (uint32_t low = 0; low < 1 << 13; ++low) lows.push_back(low);
  }
  Digest to_f16, to_bf16, to_e4m3, to_e5m2;
  for (uint32_t high = 0; high < 1 << 18; ++high) {
    for (const uint32_t low : lows) {
      const uint32_t magnitude = high << 13 | low;
      const float2 pair = {from_bits(magnitude), from_bits(~magnitude)};
      to_f16.add(__half2_raw(__floats2half2_rn(pair.x, pair.y)));
      to_bf16.add(__nv_bfloat162_raw(__floats2bfloat162_rn(pair.x, pair.y)));
      to_e4m3.add_fp8(__nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3), 0x7e);
      to_e5m2.add_fp8(__nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E5M2), 0x7c);
    }
  }
  to_f16.print("to fp16"), to_bf16.print("to bf16"), to_e4m3.print("to e4m3"), to_e5m2.print("to e5m2");
}
