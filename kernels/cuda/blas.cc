#include "blas.h"

#include <dlfcn.h>

#include <mutex>

namespace fpmix::blas {
namespace {

constexpr int kMostDevices = 256;
std::mutex mutex;
void* library = nullptr;
void* handles[kMostDevices];

// One product's calls into the library. After a failure it makes no more, but still frees what it made.
class Session {
 public:
  ~Session() {
    while (made_count_--) find<void*>(made_[made_count_].destroy)(made_[made_count_].object);
  }

  // Each argument must have exactly the type that the function declares.
  template <class... Arguments>
  void call(const char* name, Arguments... arguments) {
    if (status) return;
    const auto function = find<Arguments...>(name);
    status = function ? function(arguments...) : -1;
  }

  template <class... Arguments>
  void* make(const char* create, const char* destroy, Arguments... arguments) {
    void* object = nullptr;
    call(create, &object, arguments...);
    if (!status) made_[made_count_++] = {object, destroy};
    return object;
  }

  template <class Value>
  void set(const char* setter, void* object, int attribute, Value value) {
    call(setter, object, attribute, static_cast<const void*>(&value), sizeof value);
  }

  void* matrix(int type, int64_t rows, int64_t columns) {
    return make("cublasLtMatrixLayoutCreate", "cublasLtMatrixLayoutDestroy", type, uint64_t(rows), uint64_t(columns), rows);
  }

  int status = 0;

 private:
  template <class... Arguments>
  static auto find(const char* name) -> int (*)(Arguments...) {
    return reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name));
  }

  struct {
    void* object;
    const char* destroy;
  } made_[5];
  int made_count_ = 0;
};

int type_of(int64_t type) {
  return type == FPMIX_F32 ? kF32 : type == FPMIX_F16 ? kF16 : type == FPMIX_BF16 ? kBF16 : type == FPMIX_E4M3 ? kE4M3 : kE5M2;
}

}  // namespace

fpmix_error multiply(const Operand& a, const Operand& b, int64_t k, void* out, int64_t type, bool fast,
                     const fpmix_context& context) {
  if (context.device < 0 || context.device >= kMostDevices) return "unknown device";
  Session session;
  void* handle;
  {
    const std::lock_guard<std::mutex> lock(mutex);
    if (!library) return "cuBLASLt was not found";
    if (!handles[context.device]) session.call("cublasLtCreate", &handles[context.device]);
    handle = handles[context.device];
  }
  if (session.status) return "cuBLASLt does not start on this device";

  // cuBLASLt is column-major, so it computes the transpose, b * transpose(a), and its A is our b.
  void* product = session.make("cublasLtMatmulDescCreate", "cublasLtMatmulDescDestroy", int(kComputeF32), int(kF32));
  const auto describe = [&](int attribute, auto value) { session.set("cublasLtMatmulDescSetAttribute", product, attribute, value); };
  describe(kTransposeA, int32_t(1)), describe(kTransposeB, int32_t(0));
  describe(kScaleA, b.scale), describe(kScaleB, a.scale);
  describe(kFastAccumulation, int8_t(fast));
  // Versions before 12.8 have no modes.
  if (a.mode != kScalar) describe(kModeA, int32_t(b.mode)), describe(kModeB, int32_t(a.mode));
  void* left = session.matrix(type_of(b.format), k, b.rows);
  void* right = session.matrix(type_of(a.format), k, a.rows);
  void* result = session.matrix(type_of(type), b.rows, a.rows);

  void* limits = session.make("cublasLtMatmulPreferenceCreate", "cublasLtMatmulPreferenceDestroy");
  session.set("cublasLtMatmulPreferenceSetAttribute", limits, kMostWorkspace, uint64_t(kWorkspace));
  // Always the least, so that the choice, and with it the bits, do not depend on where a tensor lies.
  for (int operand = kAlignmentA; operand <= kAlignmentD; ++operand) {
    session.set("cublasLtMatmulPreferenceSetAttribute", limits, operand, uint32_t(16));
  }
  Heuristic best = {};
  int found = 0;
  session.call("cublasLtMatmulAlgoGetHeuristic", handle, product, left, right, result, result, limits, 1, &best, &found);
  if (session.status || !found) return "cuBLASLt has no FP8 product for these scales and types on this device";

  const float alpha = 1, beta = 0;
  session.call("cublasLtMatmul", handle, product, &alpha, b.data, left, a.data, right, &beta, out, result, out, result,
               &best, context.workspace, uint64_t(kWorkspace), context.stream);
  return session.status ? "cuBLASLt failed to launch the product" : nullptr;
}

}  // namespace fpmix::blas

fpmix_error fpmix_open_blas(const char* path) {
  using namespace fpmix::blas;
  const std::lock_guard<std::mutex> lock(mutex);
  if (!library && path) library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  return library ? nullptr : "cuBLASLt was not found";
}

int64_t fpmix_abi_version() { return FPMIX_ABI_VERSION; }
