// The CUDA product against a cuBLASLt that is strict, and at times unwilling. Choices of algorithm are
// remembered, so each case has a shape of its own.
#ifdef FPMIX_EMULATED
#include <dlfcn.h>
#include <unistd.h>

#include <cmath>
#include <random>
#include <string>
#include <thread>

#include "../cuda/blas_double.h"
#include "../cuda/shim/cuda_runtime.h"
#include "check.h"
#include "fpmix/half.h"
#include "fpmix/shapes.h"

namespace {

struct Tile {
  int64_t rows, columns;
};
constexpr Tile kTensor{0, 0}, kRow{1, 0}, k32{1, 32}, k128{1, 128}, kSquare{128, 128};

// The library's state, started afresh.
BlasDouble& blas(Quirk quirk) {
  BlasDouble& state = *reinterpret_cast<decltype(&blas_double)>(dlsym(dlopen(blas_path, RTLD_NOW), "blas_double"))();
  state = {};
  state.quirk = quirk;
  return state;
}

// Small integers with scales of 1, 2 or 4, so that every sum is exact in float32.
struct Operand {
  Operand(int64_t rows, int64_t columns, Tile tile, int scale_offset)
      : q{nullptr, nullptr, FPMIX_E4M3, 1, rows, columns, tile.rows, tile.columns, nullptr},
        codes(rows * columns),
        scales(scale_offset + fpmix::scale_count(q)),
        values(rows * columns) {
    q.data = codes.data(), q.scale = scales.data() + scale_offset;
    std::mt19937 random(rows * 1000 + columns);
    for (float& scale : scales) scale = 1 << random() % 3;
    const uint8_t code_of[] = {0, 0x38, 0x40, 0x44, 0x48, 0x4a, 0x4c, 0x4e};
    for (int64_t i = 0; i < rows * columns; ++i) {
      const int size = random() % 8, negative = random() % 2;
      codes[i] = code_of[size] | negative << 7;
      values[i] = (negative ? -size : size) * scale_at(i / columns, i % columns);
    }
  }

  float scale_at(int64_t row, int64_t column) const {
    if (row >= q.rows || column >= q.columns) return 1;
    if (!q.tile_columns) return q.scale[q.tile_rows ? row : 0];
    return q.scale[row / q.tile_rows * fpmix::divide_up(q.columns, q.tile_columns) + column / q.tile_columns];
  }

  // From cuBLASLt's manual, for rows and columns that 128 divides.
  void lay_out() {
    if (q.tile_columns == 32) {
      std::vector<uint8_t> bytes;
      for (int64_t top = 0; top < q.rows; top += 128) {
        for (int64_t left = 0; left < q.columns; left += 128) {
          for (int i = 0; i < 512; ++i) bytes.push_back(127 + std::ilogb(scale_at(top + i / 16 + i / 4 % 4 * 32, left + i % 4 * 32)));
        }
      }
      laid_out.resize(bytes.size() / 4);
      memcpy(laid_out.data(), bytes.data(), bytes.size());
    } else if (q.tile_rows == 1) {
      for (int64_t column = 0; column < q.columns; column += 128) {
        for (int64_t row = 0; row < q.rows; ++row) laid_out.push_back(scale_at(row, column));
      }
    } else {
      for (int64_t row = 0; row < q.rows; row += 128) {
        for (int64_t column = 0; column < fpmix::round_up(q.columns, 512); column += 128) laid_out.push_back(scale_at(row, column));
      }
    }
    q.blas_scale = laid_out.data();
  }

  fpmix_qtensor q;
  std::vector<uint8_t> codes;
  std::vector<float> scales, values, laid_out;
};

struct Product {
  Product(int64_t m, int64_t n, int64_t k, Tile a_tile, Tile b_tile, int scale_offset = 0)
      : a(m, k, a_tile, scale_offset), b(n, k, b_tile, scale_offset), out(m * n) {}

  // The error, or "wrong" for a result that is not the exact one rounded to bf16, or "".
  std::string run(int64_t flags = 0, int workspace_offset = 0) {
    const int64_t bytes = fpmix_matmul_workspace(&a.q, &b.q, FPMIX_BF16);
    void* memory = nullptr;
    CHECK(!posix_memalign(&memory, 256, workspace_offset + bytes));
    const fpmix_context context{0, nullptr, nullptr, nullptr, nullptr, 0, static_cast<char*>(memory) + workspace_offset, bytes};
    out.assign(out.size(), 0xffff);
    const int before = shim_stream_operations;
    const fpmix_error error = fpmix_matmul_nt(&a.q, &b.q, out.data(), FPMIX_BF16, flags, &context);
    launches = shim_stream_operations - before;
    std::free(memory);
    if (error) return error;
    for (size_t i = 0; i < out.size(); ++i) {
      const float *left = &a.values[i / b.q.rows * a.q.columns], *right = &b.values[i % b.q.rows * a.q.columns];
      float sum = 0;
      for (int64_t k = 0; k < a.q.columns; ++k) sum += left[k] * right[k];
      if (out[i] != fpmix::encode_bf16(sum)) return "wrong";
    }
    return "";
  }

  Operand a, b;
  std::vector<uint16_t> out;
  int launches = 0;
};

template <class Body>
std::string stderr_of(Body body) {
  std::FILE* file = std::tmpfile();
  const int saved = dup(STDERR_FILENO);
  dup2(fileno(file), STDERR_FILENO);
  body();
  dup2(saved, STDERR_FILENO), close(saved);
  std::string text(1000, 0);
  std::rewind(file);
  text.resize(std::fread(text.data(), 1, text.size(), file));
  std::fclose(file);
  return text;
}

}  // namespace

TEST(operands_that_suit_the_library_go_to_it_as_they_are) {
  const BlasDouble& seen = blas(Quirk::kNone);
  for (const auto& [a_tile, b_tile] : {std::pair{kTensor, kTensor}, {kRow, kRow}, {k128, kSquare}, {k128, k128}, {k32, k32}}) {
    const bool tiled = a_tile.columns;
    Product product(tiled ? 128 : 16, tiled ? 128 : 32, tiled ? 256 : 48, a_tile, b_tile);
    if (tiled) {
      CHECK(product.run() == "" && product.launches == 1);
      product.a.lay_out(), product.b.lay_out();
    }
    CHECK(product.run() == "" && product.launches == 0);
    CHECK(seen.a == product.b.q.data && seen.b == product.a.q.data && seen.out == product.out.data());
    CHECK(seen.a_scale == (tiled ? product.b.q.blas_scale : product.b.q.scale));
  }
}

TEST(laid_out_scales_are_passed_over_if_the_mode_is_not_their_own) {
  blas(Quirk::kNone);
  Product product(128, 128, 256, kSquare, kSquare);
  product.a.lay_out(), product.b.lay_out();
  CHECK(product.run() == "" && product.launches == 1);
}

TEST(one_launch_pads_and_one_crops) {
  blas(Quirk::kNone);
  for (const auto& [a_tile, b_tile] : {std::pair{kTensor, kTensor}, {kTensor, kRow}, {k128, kSquare}, {kRow, k32}}) {
    Product product(5, 21, 67, a_tile, b_tile);
    CHECK(product.run() == "" && product.launches == 2);
  }
  std::mt19937 random(0);
  for (int i = 0; i < 20; ++i) {
    const int64_t m = 1 + random() % 20, n = 1 + random() % 40, k = 1 + random() % 70;
    CHECK(Product(m, n, k, kRow, kRow).run() == "");
  }
}

TEST(a_split_sums_in_float32_and_keeps_the_tail_of_k) {
  const BlasDouble& seen = blas(Quirk::kNone);
  CHECK(Product(16, 16, 512, kTensor, kTensor).run() == "" && seen.split);
  CHECK(Product(16, 16, 528, kTensor, kTensor).run() == "" && !seen.split);
  CHECK(Product(16, 16, 1040, kTensor, kTensor).run() == "" && seen.split);
}

TEST(a_misaligned_workspace_or_scale_is_repaired) {
  blas(Quirk::kNone);
  for (const Tile tile : {kTensor, kRow}) {
    CHECK(Product(16, 16, 16, tile, tile).run(0, 16) == "");
    CHECK(Product(3, 5, 7, tile, tile).run(0, 16) == "");
    CHECK(Product(16, 16, 16, tile, tile, 1).run() == "");
  }
}

TEST(fast_accumulation_reaches_the_library_if_it_has_it) {
  const BlasDouble& seen = blas(Quirk::kNone);
  Product product(16, 48, 16, kRow, kRow);
  for (const bool fast : {true, false, true}) CHECK(product.run(fast) == "" && seen.fast_accumulation == fast);
  blas(Quirk::kLacksFastAccumulation);
  CHECK(product.run(FPMIX_FAST_ACCUMULATION) == "" && seen.products == 1 && !seen.fast_accumulation);
}

TEST(the_search_goes_on_past_a_refusal_and_is_made_once) {
  int64_t k = 640;
  for (const Quirk quirk : {Quirk::kFirstSuggestionIsInvalid, Quirk::kRefusesFirstSuggestion,
                            Quirk::kSuggestsOnlySplitsThatItRefuses, Quirk::kLacksRowwiseUpTo256Rows}) {
    const BlasDouble& seen = blas(quirk);
    Product product(16, 16, k += 128, kRow, kRow);
    if (quirk == Quirk::kLacksRowwiseUpTo256Rows) CHECK(k > 1024);
    CHECK(product.run() == "" && seen.products == 1);
    const int queries = seen.queries;
    CHECK(product.run() == "" && seen.products == 2 && seen.queries == queries && product.launches <= 2);
  }
}

TEST(a_shape_with_no_algorithm_still_gets_its_product_and_one_warning) {
  const BlasDouble& seen = blas(Quirk::kLacksSmallShapes);
  const std::string warning = stderr_of([] {
    for (const auto& [a_tile, b_tile] : {std::pair{kTensor, kTensor}, {kRow, kRow}, {k128, kSquare}, {k32, k32}}) {
      Product product(3, 131, 1163, a_tile, b_tile);
      CHECK(product.run() == "" && product.run() == "" && product.launches == 1);
    }
  });
  CHECK(seen.products == 0 && warning.find("M=3, N=131, K=1163") != warning.npos && warning.find('\n') == warning.size() - 1);
}

TEST(only_a_missing_recipe_is_called_one) {
  Product product(16, 64, 16, kRow, kRow);
  blas(Quirk::kLacksEverything);
  CHECK(product.run().find("cuBLASLt has no FP8 product") == 0);
  blas(Quirk::kFailsToSuggest);
  CHECK(product.run() == "cublasLtMatmulAlgoGetHeuristic failed with cuBLAS status 14");
  blas(Quirk::kFailsToLaunch);
  CHECK(product.run() == "cublasLtMatmul failed with cuBLAS status 13");
  const BlasDouble& seen = blas(Quirk::kNone);
  CHECK(product.run() == "" && seen.products == 1);
}

TEST(threads_share_the_choices) {
  std::vector<std::thread> threads;
  for (int i = 0; i < 3; ++i) {
    threads.emplace_back([] {
      for (int64_t k = 16; k <= 64; k += 16) CHECK(Product(32, 32, k, kTensor, kTensor).run() == "");
    });
  }
  for (std::thread& thread : threads) thread.join();
}
#endif
