// Chooses the instruction set at run time.
#include <atomic>
#include <cstring>
#include <vector>

#include "fpmix/abi.h"
#include "loops.h"

namespace fpmix {
namespace {

struct Isa {
  const char* name;
  const Loops* loops;
};

std::vector<Isa> detect() {
  std::vector<Isa> found{{"generic", &generic_loops}};
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with AVX2 and FMA also has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.push_back({"avx2", &avx2_loops});
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return found;
  }
  found.push_back({"avx512", &avx512_loops});
#endif
  return found;
}

const std::vector<Isa> supported = detect();
std::atomic<const Isa*> active{&supported.back()};

}  // namespace

const Loops& active_loops() { return *active.load()->loops; }

}  // namespace fpmix

int64_t fpmix_abi_version() { return FPMIX_ABI_VERSION; }

const char* fpmix_isa() { return fpmix::active.load()->name; }

const char* fpmix_supported_isa(int64_t index) {
  return index >= 0 && index < int64_t(fpmix::supported.size()) ? fpmix::supported[index].name : nullptr;
}

fpmix_error fpmix_select_isa(const char* name) {
  for (const fpmix::Isa& isa : fpmix::supported) {
    if (name && std::strcmp(isa.name, name) == 0) {
      fpmix::active = &isa;
      return nullptr;
    }
  }
  return "this processor lacks that instruction set";
}
