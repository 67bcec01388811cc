#include <cstring>

#include "check.h"
#include "fpmix/shapes.h"

namespace {

const int64_t kTiles[][2] = {{0, 0}, {1, 0}, {1, 32}, {1, 128}, {128, 128}};

struct Quantized {
  Quantized(int64_t format, int64_t batch, int64_t rows, int64_t columns, const int64_t* tile)
      : q{nullptr, nullptr, format, batch, rows, columns, tile[0], tile[1], nullptr},
        data(batch * rows * columns),
        scale(fpmix::scale_count(q)) {
    q.data = data.data(), q.scale = scale.data();
  }
  fpmix_qtensor q;
  std::vector<uint8_t> data;
  std::vector<float> scale;
};

// Values that both formats hold exactly, whose size differs from tile to tile.
std::vector<float> pattern(int64_t count) {
  std::vector<float> x(count);
  for (int64_t i = 0; i < count; ++i) x[i] = float((i * 7919 % 9 - 4) * (1 << i / 37 % 4));
  return x;
}

fpmix_error multiply(const fpmix_qtensor& a, const fpmix_qtensor& b, void* out, int64_t type) {
#ifdef FPMIX_EMULATED
  const Context context(fpmix_matmul_workspace(&a, &b, type));
#endif
  return fpmix_matmul_nt(&a, &b, out, type, 0, &context);
}

}  // namespace

TEST(a_round_trip_is_exact_and_stays_inside_its_buffers) {
  const int64_t shapes[][3] = {{1, 1, 1}, {2, 3, 33}, {1, 17, 31}, {2, 129, 515}, {1, 2, 33001}, {1, 0, 5}, {1, 4, 0}};
  for (const auto& [batch, rows, columns] : shapes) {
    for (const auto& tile : kTiles) {
      const int64_t format = rows % 2 ? FPMIX_E4M3 : FPMIX_E5M2, count = batch * rows * columns;
      Quantized q(format, batch, rows, columns, tile), t(format, batch, columns, rows, tile);
      const std::vector<float> x = pattern(count);
      std::vector<float> back(count), turned(count);
      CHECK(!fpmix_quantize(x.data(), FPMIX_F32, nullptr, &q.q, &t.q, &context));
      CHECK(!fpmix_dequantize(&q.q, back.data(), FPMIX_F32, &context) && back == x);
      CHECK(!fpmix_dequantize(&t.q, turned.data(), FPMIX_F32, &context));
      for (int64_t i = 0; i < count; ++i) {
        CHECK(turned[(i / (rows * columns) * columns + i % columns) * rows + i / columns % rows] == x[i]);
      }
      const std::vector<uint8_t> half = ones(FPMIX_F16, count);
      std::vector<uint8_t> half_back(half.size());
      const std::vector<float> given(q.scale.size(), 0.25f);
      CHECK(!fpmix_quantize(half.data(), FPMIX_F16, given.data(), &q.q, nullptr, &context));
      CHECK(!fpmix_dequantize(&q.q, half_back.data(), FPMIX_F16, &context) && half_back == half);
    }
  }
}

TEST(the_product_is_exact_and_stays_inside_its_buffers) {
  const int64_t shapes[][3] = {{1, 1, 1}, {7, 17, 31}, {13, 33, 257}, {267, 35, 300}, {2, 130, 70}, {0, 3, 4}, {3, 4, 0}};
  for (const auto& [m, n, k] : shapes) {
    const std::vector<float> x = pattern(m * k), w = pattern(n * k);
    std::vector<float> expected(m * n);
    for (int64_t i = 0; i < m * n * k; ++i) expected[i / k] += x[i / k / n * k + i % k] * w[i / k % n * k + i % k];
    for (const auto& tile : kTiles) {
      Quantized a(FPMIX_E5M2, 1, m, k, tile), b(FPMIX_E4M3, 1, n, k, tile);
      CHECK(!fpmix_quantize(x.data(), FPMIX_F32, nullptr, &a.q, nullptr, &context));
      CHECK(!fpmix_quantize(w.data(), FPMIX_F32, nullptr, &b.q, nullptr, &context));
      std::vector<float> out(m * n, 1);
      std::vector<uint16_t> half(m * n);
      CHECK(!multiply(a.q, b.q, out.data(), FPMIX_F32) && out == expected);
      CHECK(!multiply(b.q, a.q, half.data(), FPMIX_BF16));
    }
  }
}

TEST(fp8_calls_refuse_what_does_not_fit) {
  Quantized a(FPMIX_E4M3, 1, 2, 3, kTiles[0]), b(FPMIX_E4M3, 1, 2, 4, kTiles[0]);
  float x[8] = {};
  CHECK(fpmix_matmul_nt(&a.q, &b.q, x, FPMIX_F32, 0, nullptr));
  for (const auto& tile : kTiles) {
    Quantized c(FPMIX_E4M3, 1, 0, 3, tile);
    CHECK(bool(fpmix_matmul_nt(&c.q, &c.q, x, FPMIX_F32, FPMIX_FAST_ACCUMULATION, nullptr)) == (tile[1] != 0));
    CHECK(fpmix_matmul_nt(&c.q, &c.q, x, FPMIX_F32, 2, nullptr));
  }
  CHECK(fpmix_quantize(x, FPMIX_F32, nullptr, &a.q, &b.q, nullptr));
  CHECK(fpmix_quantize(x, FPMIX_F64, nullptr, &a.q, nullptr, nullptr));
  CHECK(fpmix_dequantize(&a.q, nullptr, FPMIX_F32, nullptr));
  a.q.tile_columns = 7;
  CHECK(fpmix_dequantize(&a.q, x, FPMIX_F32, nullptr));
}
