// A minimal harness. Buffers are vectors of the exact size, so the sanitizer sees any overrun.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <vector>

#include "fpmix/abi.h"

#define CHECK(condition)                                                                \
  if (!(condition)) {                                                                   \
    std::printf("%s:%d: %s\n", __FILE__, __LINE__, #condition); \
    std::exit(1);                                                                       \
  }

inline std::vector<void (*)()> tests;

#define TEST(name)                                              \
  static void name();                                           \
  static const bool name##_added = (tests.push_back(name), true); \
  static void name()

// `count` copies of 1.0 in a floating-point type.
inline std::vector<uint8_t> ones(int64_t type, int64_t count) {
  const std::vector<uint8_t> patterns[] = {
      {}, {0, 0, 0x80, 0x3f}, {0, 0x3c}, {0x80, 0x3f}, {0, 0, 0, 0, 0, 0, 0xf0, 0x3f}};
  const std::vector<uint8_t>& pattern = patterns[type];
  std::vector<uint8_t> bytes(pattern.size() * count);
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = pattern[i % pattern.size()];
  return bytes;
}

// Three threads for the CPU's kernels, and a workspace of exactly this size for CUDA's.
struct Context : fpmix_context {
  explicit Context(int64_t bytes = FPMIX_NORM_WORKSPACE)
      : fpmix_context{3, nullptr, nullptr, nullptr, nullptr, 0, std::malloc(bytes), bytes} {}
  ~Context() { std::free(workspace); }
  Context(const Context&) = delete;
};

inline const Context context;

// The stand-in for cuBLASLt, if these are the CUDA kernels.
inline const char* blas_path;
