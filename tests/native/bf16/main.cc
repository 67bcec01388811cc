// Prints the emulated processor's instruction sets and its default. Given one's name, it runs the tests on that.
#include "../check.h"
#include "emulation.h"

// The other tests would also pass if the bf16 loop left everything to the float one.
TEST(pairs_serve_from_three_rows_on_if_the_scales_allow) {
  const auto pair_products = [](int64_t rows, float scale) {
    std::vector<uint8_t> codes(32 * 64);
    std::vector<float> out(rows * 32);
    const fpmix_qtensor a{codes.data(), &scale, FPMIX_E4M3, 1, rows, 64, 0, 0, nullptr};
    const fpmix_qtensor b{codes.data(), &scale, FPMIX_E4M3, 1, 32, 64, 0, 0, nullptr};
    emulation::pair_products = 0;
    CHECK(!fpmix_matmul_nt(&a, &b, out.data(), FPMIX_F32, 0, nullptr));
    return emulation::pair_products;
  };
  CHECK(pair_products(3, 0.25f) == 3 * 2 * 32);
  CHECK(pair_products(2, 0.25f) == 0);
  CHECK(pair_products(3, 0.3f) == 0);
}

int main(int count, char** arguments) {
  if (count == 2) {
    CHECK(!fpmix_select_isa(arguments[1]));
    for (auto test : tests) test();
    std::printf("%zu tests passed\n", tests.size());
    return 0;
  }
  for (int64_t i = 0; const char* isa = fpmix_supported_isa(i); ++i) std::printf("%s ", isa);
  std::printf("\n%s\n", fpmix_isa());
}
