// The casts and the FP8 norm against their definitions, in the shapes and at the addresses that choose a kernel's paths.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <random>

#include "../cuda/shim/narrow_floats.h"
#include "check.h"
#ifdef FPMIX_EMULATED
#include "../cuda/shim/cuda_fp8.h"
#endif

namespace {

struct Tile {
  int64_t rows, columns;
};
constexpr Tile kTensor{0, 0}, kRow{1, 0}, k32{1, 32}, k128{1, 128}, kSquare{128, 128};
constexpr Tile kTiles[] = {kTensor, kRow, k32, k128, kSquare};

struct Shape {
  int64_t batch, rows, columns;
  int64_t size() const { return batch * rows * columns; }
};

int64_t parts(int64_t size, int64_t part) { return part ? (size + part - 1) / part : 1; }

bool same(float a, float b) { return std::isnan(a) ? std::isnan(b) : a == b && std::signbit(a) == std::signbit(b); }

// An array that starts `offset` elements past an aligned address. It ends where its memory does, so the sanitizer sees
// an overrun, and it checks that nothing before it was written.
template <class T>
struct Array {
  Array(int64_t size, int offset) : offset(offset), memory(size + offset, T(77)) {}
  ~Array() { CHECK(std::count(memory.begin(), memory.begin() + offset, T(77)) == offset); }
  T* data() { return memory.data() + offset; }
  int offset;
  std::vector<T> memory;
};

// Values that bf16 and fp16 both hold, whose size varies along both axes. One is infinite if `spoiled`.
struct Input {
  Input(Shape shape, int64_t type, int offset = 0, bool spoiled = false)
      : shape(shape), type(type), values(shape.size()), wide(shape.size(), offset), narrow(shape.size(), offset) {
    std::mt19937 random(shape.size());
    for (int64_t i = 0; i < shape.size(); ++i) {
      const int64_t row = i / shape.columns, column = i % shape.columns;
      const int exponent = (row * 7 + row / 128) % 5 + (column / 29 * 3 + column % 3) % 7 - 12 + (random() % 97 ? 0 : 4);
      values[i] = row % 50 == 49 ? 0 : std::ldexp(float(int(random() % 511) - 255), exponent);
    }
    if (spoiled) values[shape.size() * 2 / 3] = -INFINITY;
    store();
  }

  void store() {
    for (int64_t i = 0; i < shape.size(); ++i) {
      wide.data()[i] = values[i];
      narrow.data()[i] = shim::narrowed(values[i], type == FPMIX_F16 ? shim::kF16 : shim::kBf16);
    }
  }

  const void* data() { return type == FPMIX_F32 ? static_cast<void*>(wide.data()) : narrow.data(); }

  Shape shape;
  int64_t type;
  std::vector<float> values;
  Array<float> wide;
  Array<uint16_t> narrow;
};

// One output of a cast, and what it should hold.
struct Output {
  Output(const Input& x, int64_t format, Tile tile, bool transposed, int offset = 0)
      : shape{x.shape.batch, transposed ? x.shape.columns : x.shape.rows, transposed ? x.shape.rows : x.shape.columns},
        tile(tile),
        fp8(format == FPMIX_E4M3 ? shim::kE4M3 : shim::kE5M2),
        values(x.values),
        right_scales(tile.rows ? shape.batch * parts(shape.rows, tile.rows) * parts(shape.columns, tile.columns) : 1),
        scales(right_scales.size(), 77),
        codes(shape.size(), offset),
        q{codes.data(), scales.data(), format, shape.batch, shape.rows, shape.columns, tile.rows, tile.columns, nullptr} {
    const int64_t area = shape.rows * shape.columns;
    std::vector<double> amax(right_scales.size());
    for (int64_t i = 0; i < shape.size(); ++i) {
      if (transposed) values[i] = x.values[i / area * area + i % shape.columns * shape.rows + i % area / shape.columns];
      amax[tile_of(i)] = std::max<double>(amax[tile_of(i)], std::abs(values[i]));
    }
    for (size_t t = 0; t < amax.size(); ++t) {
      const double needed = amax[t] / shim::widened(fp8.largest, fp8);
      right_scales[t] = std::isinf(needed) ? NAN : needed ? std::exp2(std::ceil(std::log2(needed))) : 1;
    }
  }

  int64_t tile_of(int64_t i) const {
    if (!tile.rows) return 0;
    const int64_t matrix = i / shape.columns / shape.rows, row = i / shape.columns % shape.rows, column = i % shape.columns;
    const int64_t grid_row = matrix * parts(shape.rows, tile.rows) + row / tile.rows;
    return grid_row * parts(shape.columns, tile.columns) + (tile.columns ? column / tile.columns : 0);
  }

  float decoded(int64_t i) { return shim::widened(codes.data()[i], fp8); }

  void check() {
    CHECK(std::equal(scales.begin(), scales.end(), right_scales.begin(), same));
    for (int64_t i = 0; i < shape.size(); ++i) {
      const float scaled = std::isinf(values[i]) ? NAN : values[i] / scales[tile_of(i)];
      CHECK(same(decoded(i), shim::widened(shim::narrowed(scaled, fp8, true), fp8)));
    }
  }

  void check_reading(int offset) {
    Array<float> wide(shape.size(), offset);
    Array<uint16_t> narrow(shape.size(), offset);
    CHECK(!fpmix_dequantize(&q, wide.data(), FPMIX_F32, &context) && !fpmix_dequantize(&q, narrow.data(), FPMIX_BF16, &context));
    const float loss_scale = 3;
    double squares = 0;
    for (int64_t i = 0; i < shape.size(); ++i) {
      const float value = decoded(i) * scales[tile_of(i)], unscaled = value * (1 / loss_scale);
      CHECK(same(wide.data()[i], value) && same(shim::widened(narrow.data()[i], shim::kBf16), value));
      squares += double(unscaled) * unscaled;
    }
    uint8_t found_inf = 77;
    float norm;
    CHECK(!fpmix_measure_fp8(&q, 1, &loss_scale, &found_inf, &norm, &context));
    CHECK(found_inf == std::isnan(squares) && same(norm, float(std::sqrt(squares))));
  }

  Shape shape;
  Tile tile;
  shim::Format fp8;
  std::vector<float> values, right_scales, scales;
  Array<uint8_t> codes;
  fpmix_qtensor q;
};

void cast(Input& x, Output* straight, Output* transposed, const float* given = nullptr) {
  CHECK(!fpmix_quantize(x.data(), x.type, given, straight ? &straight->q : nullptr, transposed ? &transposed->q : nullptr, &context));
  if (straight) straight->check();
  if (transposed) transposed->check();
}

// Each case takes the next of these, so that they meet every tile and shape in turn.
int64_t type_of(int number) { return number % 3 == 0 ? FPMIX_BF16 : number % 3 == 1 ? FPMIX_F32 : FPMIX_F16; }
int64_t format_of(int number) { return number % 2 ? FPMIX_E5M2 : FPMIX_E4M3; }

}  // namespace

TEST(casts_with_transpose_are_right_in_whole_and_ragged_squares) {
  const struct {
    Shape shape;
    int offset;
  } cases[] = {{{1, 128, 256}, 0}, {{1, 128, 128}, 3}, {{1, 136, 40}, 0},
               {{2, 131, 133}, 0}, {{3, 8, 16}, 1},    {{2, 130, 128}, 0}};
  int number = 0;
  for (const auto& [shape, offset] : cases) {
    for (const Tile tile : kTiles) {
      Input x(shape, type_of(number), offset, number % 4 == 3);
      Output straight(x, format_of(number), tile, false, offset), transposed(x, format_of(number), tile, true, offset);
      cast(x, &straight, &transposed);
      straight.check_reading(offset);
      ++number;
    }
  }
}

TEST(each_output_has_its_own_tile_and_may_be_alone) {
  Input x({1, 130, 136}, FPMIX_BF16);
  for (int i = 0; i < 5; ++i) {
    Output straight(x, FPMIX_E4M3, kTiles[i], false), transposed(x, FPMIX_E4M3, kTiles[(i + 1) % 5], true);
    cast(x, &straight, &transposed);
    Output alone(x, FPMIX_E5M2, kTiles[i], true);
    cast(x, nullptr, &alone);
  }
}

TEST(casts_are_right_along_long_rows_with_their_own_or_given_scales) {
  int number = 0;
  for (const Shape shape : {Shape{1, 2, 16384 + 128}, Shape{2, 1, 16384 + 133}, Shape{1, 3, 1000}, Shape{5, 7, 96}}) {
    for (const Tile tile : kTiles) {
      if (tile.rows == 128 && shape.columns > 1000) continue;
      Input x(shape, type_of(number), 0, number % 4 == 3);
      Output q(x, format_of(number), tile, false);
      cast(x, &q, nullptr);
      q.check_reading(0);
      // These saturate the largest values, and leave an infinity to show in its own code.
      for (size_t t = 0; t < q.scales.size(); ++t) q.right_scales[t] = std::ldexp(1.0f, int(t % 5) - 7);
      cast(x, &q, nullptr, q.right_scales.data());
      ++number;
    }
  }
}

TEST(a_square_of_zeros_does_not_raise_the_scale_of_its_tile) {
  Input x({1, 130, 130}, FPMIX_F32);
  for (const float last : {0.0f, 0x1p-20f}) {
    std::fill(x.values.begin(), x.values.end(), 0.0f);
    x.values.back() = last;
    x.store();
    for (const Tile tile : {kTensor, kRow}) {
      Output straight(x, FPMIX_E4M3, tile, false), transposed(x, FPMIX_E4M3, tile, true);
      cast(x, &straight, &transposed);
    }
  }
}

TEST(the_norm_takes_more_fp8_tensors_than_fit_one_launch) {
  uint8_t one = 0x38, found_inf;
  float scale = 1, norm;
  const std::vector<fpmix_qtensor> tensors(100, {&one, &scale, FPMIX_E4M3, 1, 1, 1, 1, 128, nullptr});
  CHECK(!fpmix_measure_fp8(tensors.data(), tensors.size(), &scale, &found_inf, &norm, &context) && !found_inf && norm == 10);
}

#ifdef FPMIX_EMULATED
namespace {

// The bytes of an output's scales as cuBLASLt reads them, written in the order of memory.
std::vector<uint8_t> laid_out(const Output& q) {
  const int64_t down = parts(q.shape.rows, 128), across = parts(q.shape.columns, 128);
  std::vector<uint8_t> bytes;
  const auto add = [&](int64_t row, int64_t column) {
    const float scale = row < q.shape.rows && column < q.shape.columns ? q.scales[q.tile_of(row * q.shape.columns + column)] : 1;
    const uint8_t* first = reinterpret_cast<const uint8_t*>(&scale);
    if (q.tile.columns == 32) bytes.push_back(std::isnan(scale) ? 255 : std::ilogb(scale) + 127);
    else bytes.insert(bytes.end(), first, first + 4);
  };
  if (q.tile.rows == 128) {
    for (int64_t i = 0; i < down; ++i) {
      for (int64_t j = 0; j < parts(across, 4) * 4; ++j) add(128 * i, 128 * j);
    }
  } else if (q.tile.columns == 128) {
    for (int64_t j = 0; j < across; ++j) {
      for (int64_t row = 0; row < 128 * down; ++row) add(row, 128 * j);
    }
  } else {
    for (int64_t square = 0; square < down * across; ++square) {
      for (int byte = 0; byte < 512; ++byte) {
        add(square / across * 128 + byte / 16 + byte / 4 % 4 * 32, square % across * 128 + byte % 4 * 32);
      }
    }
  }
  return bytes;
}

int operations_of_cast(Input& x, Output* straight, Output* transposed, const float* given = nullptr) {
  const int before = shim_stream_operations;
  cast(x, straight, transposed, given);
  return shim_stream_operations - before;
}

}  // namespace

TEST(one_kernel_casts_and_lays_the_scales_out_for_cublas) {
  int number = 0;
  for (const Shape shape : {Shape{1, 128, 256}, Shape{1, 131, 161}, Shape{1, 2, 640}}) {
    for (const Tile tile : {k32, k128, kSquare}) {
      Input x(shape, type_of(number), 0, number % 2);
      Output straight(x, FPMIX_E4M3, tile, false), transposed(x, FPMIX_E4M3, tile, true);
      std::vector<uint8_t> first(laid_out(straight).size(), 77), second(laid_out(transposed).size(), 77);
      straight.q.blas_scale = first.data(), transposed.q.blas_scale = second.data();
      CHECK(operations_of_cast(x, &straight, &transposed) == 1);
      CHECK(first == laid_out(straight) && second == laid_out(transposed));

      std::fill(first.begin(), first.end(), 77);
      for (size_t t = 0; t < straight.scales.size(); ++t) straight.right_scales[t] = std::ldexp(1.0f, int(t % 7) - 9);
      CHECK(operations_of_cast(x, &straight, nullptr, straight.right_scales.data()) == 1 && first == laid_out(straight));
      ++number;
    }
  }
}

TEST(a_tensorwise_cast_with_transpose_takes_three_operations) {
  Input x({1, 130, 130}, FPMIX_BF16);
  Output straight(x, FPMIX_E4M3, kTensor, false), transposed(x, FPMIX_E4M3, kTensor, true);
  CHECK(operations_of_cast(x, &straight, &transposed) == 3);
}

TEST(long_rows_fill_every_block) {
  constexpr int kValuesOfBlock = 128 * 128;
  for (const Shape shape : {Shape{1, 1, 2 * kValuesOfBlock}, Shape{1, 2, kValuesOfBlock - 1}}) {
    Input x(shape, FPMIX_BF16);
    Output q(x, FPMIX_E4M3, k128, false);
    const int before = shim_blocks;
    cast(x, &q, nullptr);
    CHECK(shim_blocks - before == 2);
  }
}

TEST(fp8_is_converted_by_the_hardware_from_sm_89_on) {
  for (const char* architecture : {"800", "890", "900"}) {
    setenv("SHIM_ARCHITECTURE", architecture, true);
    const bool has_it = std::atoi(architecture) >= 890;
    for (const int64_t format : {FPMIX_E4M3, FPMIX_E5M2}) {
      Input x({1, 128, 133}, FPMIX_BF16, 0, format == FPMIX_E5M2);
      Output straight(x, format, k32, false), transposed(x, format, k32, true);
      shim_converted_fp8 = false;
      cast(x, &straight, &transposed);
      CHECK(shim_converted_fp8.exchange(false) == has_it);
      transposed.check_reading(0);
      CHECK(shim_converted_fp8 == has_it);
    }
  }
  unsetenv("SHIM_ARCHITECTURE");
}
#endif
