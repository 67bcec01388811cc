// Runs every test of the C ABI: on each instruction set, or on the emulated CUDA kernels.
#include "check.h"

static void run_all(const char* name) {
  for (auto test : tests) test();
  std::printf("%s: %zu tests passed\n", name, tests.size());
}

int main([[maybe_unused]] int count, [[maybe_unused]] char** arguments) {
#ifdef FPMIX_EMULATED
  CHECK(count == 2 && !fpmix_open_blas(arguments[1]));
  blas_path = arguments[1];
  run_all("cuda");
#else
  for (int64_t i = 0; const char* isa = fpmix_supported_isa(i); ++i) {
    CHECK(!fpmix_select_isa(isa));
    run_all(isa);
  }
#endif
}
