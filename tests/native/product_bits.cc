// The CPU's product against a plain sum over K, bit for bit. A GPU sums in another order.
#ifndef FPMIX_EMULATED
#include <cmath>
#include <random>

#include "../../kernels/cpu/float_mode.h"
#include "check.h"
#include "fpmix/half.h"
#include "fpmix/shapes.h"

namespace {

const int64_t kTiles[][2] = {{0, 0}, {1, 0}, {1, 32}, {1, 128}, {128, 128}};

std::mt19937 generator;

float value_of(uint8_t code, int64_t format) {
  const int bits = format == FPMIX_E4M3 ? 3 : 2, bias = format == FPMIX_E4M3 ? 7 : 15;
  const int exponent = (code & 0x7f) >> bits, mantissa = code % (1 << bits);
  float size = std::ldexp(float(mantissa + (exponent ? 1 << bits : 0)), (exponent ? exponent : 1) - bias - bits);
  if (exponent == 31 || (code & 0x7f) == 0x7f) size = mantissa ? NAN : INFINITY;
  return code & 0x80 ? -size : size;
}

// Random finite codes, and scales from `least` to 8 times that. Terms then differ so much in size that most sums round.
struct Operand {
  Operand(int64_t format, int64_t rows, int64_t columns, const int64_t* tile, float least = 1)
      : q{nullptr, nullptr, format, 1, rows, columns, tile[0], tile[1], nullptr},
        codes(rows * columns),
        scales(fpmix::scale_count(q)) {
    q.data = codes.data(), q.scale = scales.data();
    for (uint8_t& code : codes) {
      do code = uint8_t(generator());
      while (!std::isfinite(value_of(code, format)));
    }
    for (float& scale : scales) scale = least * float(1 << generator() % 4);
  }

  std::vector<float> values() const {
    std::vector<float> x(codes.size());
    for (size_t i = 0; i < x.size(); ++i) {
      const int64_t row = q.tile_rows ? i / q.columns / q.tile_rows : 0;
      const int64_t column = q.tile_columns ? i % q.columns / q.tile_columns : 0;
      x[i] = value_of(codes[i], q.format) * scales[row * fpmix::tile_count(q.columns, q.tile_columns) + column];
    }
    return x;
  }

  fpmix_qtensor q;
  std::vector<uint8_t> codes;
  std::vector<float> scales;
};

__attribute__((noinline)) std::vector<float> plain_product(const Operand& a, const Operand& b) {
  const std::vector<float> x = a.values(), w = b.values();
  const int64_t n = b.q.rows, depth = a.q.columns;
  std::vector<float> sums(a.q.rows * n);
  for (size_t i = 0; i < sums.size(); ++i) {
    for (int64_t k = 0; k < depth; ++k) sums[i] += x[i / n * depth + k] * w[i % n * depth + k];
  }
  return sums;
}

// Every term must be exact, as some instruction sets round it before adding it, and others do not.
bool has_the_plain_bits(const Operand& a, const Operand& b, const fpmix_context* threads = nullptr) {
  std::vector<float> out(a.q.rows * b.q.rows);
  std::vector<uint16_t> half(out.size());
  CHECK(!fpmix_matmul_nt(&a.q, &b.q, out.data(), FPMIX_F32, 0, threads));
  CHECK(!fpmix_matmul_nt(&a.q, &b.q, half.data(), FPMIX_BF16, 0, threads));
  const fpmix::FloatMode mode;
  const std::vector<float> expected = plain_product(a, b);
  for (size_t i = 0; i < out.size(); ++i) {
    const bool same = std::isnan(expected[i]) ? std::isnan(out[i]) : fpmix::bits_of(out[i]) == fpmix::bits_of(expected[i]);
    if (!same || half[i] != fpmix::encode_bf16(expected[i])) return false;
  }
  return true;
}

}  // namespace

TEST(sums_run_over_k_in_order_for_every_tile_and_tail) {
  const int64_t shapes[][3] = {{3, 1, 1}, {4, 15, 2}, {5, 17, 31}, {13, 33, 257}, {130, 3, 129}, {3, 130, 191}};
  for (const auto& [m, n, k] : shapes) {
    for (const auto& tile_a : kTiles) {
      for (const auto& tile_b : kTiles) {
        const int64_t format = generator() % 2 ? FPMIX_E4M3 : FPMIX_E5M2;
        CHECK(has_the_plain_bits({format, m, k, tile_a}, {generator() % 2 ? FPMIX_E4M3 : FPMIX_E5M2, n, k, tile_b}));
      }
    }
  }
}

TEST(sums_run_over_k_in_order_for_every_height_of_panel) {
  for (int64_t m = 1; m <= 25; ++m) CHECK(has_the_plain_bits({FPMIX_E5M2, m, 67, kTiles[2]}, {FPMIX_E4M3, 35, 67, kTiles[1]}));
}

TEST(sums_run_over_k_in_order_across_blocks_and_threads) {
  // The first has more of K than is packed at once, and the second more rows than a block.
  const int64_t shapes[][3] = {{260, 35, 1301}, {270, 70, 300}};
  for (const auto& [m, n, k] : shapes) {
    const Operand a(FPMIX_E4M3, m, k, kTiles[3]), b(FPMIX_E4M3, n, k, kTiles[4]);
    CHECK(has_the_plain_bits(a, b) && has_the_plain_bits(a, b, &context));
  }
}

TEST(every_code_keeps_its_value_at_either_place_in_a_pair) {
  for (const int64_t format : {FPMIX_E4M3, FPMIX_E5M2}) {
    for (const int place : {0, 1}) {
      Operand all(format, 256, 2, kTiles[0]), other(FPMIX_E4M3, 3, 2, kTiles[0]);
      for (int code = 0; code < 256; ++code) all.codes[2 * code + place] = uint8_t(code);
      CHECK(has_the_plain_bits(all, other) && has_the_plain_bits(other, all));
    }
  }
}

TEST(scales_may_flush_values_or_overflow_them) {
  for (const int64_t format : {FPMIX_E4M3, FPMIX_E5M2}) {
    const Operand flushed(format, 9, 33, kTiles[2], 0x1p-126f), large(FPMIX_E4M3, 20, 33, kTiles[2], 0x1p100f);
    CHECK(has_the_plain_bits(flushed, large) && has_the_plain_bits(large, flushed));
    const Operand overflowed(format, 40, 3, kTiles[2], 0x1p119f), small(FPMIX_E4M3, 9, 3, kTiles[2], 0x1p-100f);
    CHECK(has_the_plain_bits(overflowed, small) && has_the_plain_bits(small, overflowed));
  }
}

TEST(an_unusual_scale_counts_in_full_wherever_it_is) {
  // bf16 holds every code times the first of these, but not times the second or third.
  const float unusual[] = {1.875f, 1.9375f, 1 + 0x1p-12f, 0, -2, INFINITY, NAN, fpmix::reinterpret<float>(0x7f800001u)};
  for (const float scale : unusual) {
    for (const auto& tile : kTiles) {
      for (const bool last : {false, true}) {
        Operand x(FPMIX_E4M3, 130, 160, tile), other(FPMIX_E4M3, 3, 160, kTiles[0]);
        (last ? x.scales.back() : x.scales.front()) = scale;
        CHECK(has_the_plain_bits(x, other) && has_the_plain_bits(other, x));
      }
    }
  }
}
#endif
