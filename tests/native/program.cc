#include "check.h"
#include "fpmix/shapes.h"

namespace {

// The arrays of a call, in this order.
enum { kX, kW, kXCodes, kXScales, kWCodes, kWScales, kY };

fpmix_qtensor rowwise(int64_t rows, int64_t columns) { return {nullptr, nullptr, FPMIX_E4M3, 1, rows, columns, 1, 0, nullptr}; }

// Casts x and w, and multiplies them. Matrix i of w is all i + 1.
struct Layer {
  static constexpr int64_t kGroups = 3, kN = 16, kK = 32;

  Layer(int64_t rows_of_each, int64_t rows) : x(rows * kK, 1), x_scales(rows), y(rows * kN, -1), x_codes(rows * kK) {
    for (size_t i = 0; i < w.size(); ++i) w[i] = float(i / (kN * kK) + 1);
    const fpmix_qtensor a = rowwise(rows_of_each, kK), b = rowwise(kN, kK);
    steps = {{FPMIX_CAST, FPMIX_F32, 0, nullptr, a, {}, {kX, kXCodes, kXScales, -1, -1, -1, -1}},
             {FPMIX_CAST, FPMIX_F32, 0, nullptr, b, {}, {kW, kWCodes, kWScales, -1, -1, -1, -1}},
             {FPMIX_PRODUCT, FPMIX_F32, 0, nullptr, a, b, {kY, kXCodes, kXScales, -1, kWCodes, kWScales, -1}}};
  }

  fpmix_error run(const int32_t* ends) {
#ifdef FPMIX_EMULATED
    const fpmix_qtensor largest = rowwise(int64_t(x_scales.size()), kK);
    const Context context(fpmix_matmul_workspace(&largest, &steps[2].b, FPMIX_F32) + (1 << 16));
#endif
    void* const arrays[] = {x.data(), w.data(), x_codes.data(), x_scales.data(), w_codes.data(), w_scales.data(), y.data()};
    const fpmix_program program{steps.data(), int64_t(steps.size()), kGroups, int64_t(x_scales.size())};
    return fpmix_run_program(&program, arrays, ends, &context);
  }

  std::vector<float> x, x_scales, y, w = std::vector<float>(kGroups * kN * kK), w_scales = std::vector<float>(kGroups * kN);
  std::vector<uint8_t> x_codes, w_codes = std::vector<uint8_t>(kGroups * kN * kK);
  std::vector<fpmix_step> steps;
};

}  // namespace

TEST(a_program_runs_for_each_matrix_of_a_stack) {
  Layer layer(5, 15);
  CHECK(!layer.run(nullptr));
  for (size_t i = 0; i < layer.y.size(); ++i) CHECK(layer.y[i] == float(Layer::kK * (i / Layer::kN / 5 + 1)));
}

TEST(groups_differ_in_size_and_the_rows_of_none_are_left) {
  Layer layer(FPMIX_GROUP_SIZE, 8);
  const int32_t ends[] = {2, 2, 7};
  CHECK(!layer.run(ends));
  for (size_t i = 0; i < layer.y.size(); ++i) {
    const size_t row = i / Layer::kN;
    CHECK(layer.y[i] == (row < 2 ? Layer::kK : row < 7 ? 3 * Layer::kK : -1));
  }
}

TEST(bad_or_missing_ends_are_refused_before_anything_is_written) {
  Layer layer(FPMIX_GROUP_SIZE, 8);
  const int32_t bad[][3] = {{2, 1, 7}, {-1, 2, 7}, {2, 2, 9}};
  for (const auto& ends : bad) CHECK(layer.run(ends));
  CHECK(layer.run(nullptr));
  CHECK(layer.w_scales == std::vector<float>(layer.w_scales.size()));
}
