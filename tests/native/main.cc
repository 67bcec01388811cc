// Runs every test of the C ABI on every instruction set.
#include "check.h"

int main() {
  for (int64_t i = 0; const char* isa = fpmix_supported_isa(i); ++i) {
    CHECK(!fpmix_select_isa(isa));
    for (auto test : tests) test();
    std::printf("%s: %zu tests passed\n", isa, tests.size());
  }
}
