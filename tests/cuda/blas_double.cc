// Stands in for cuBLASLt's product: reads the descriptors back, enforces the library's rules, and multiplies.
// With FPMIX_REAL_BLAS the descriptors are the real library's. BLAS_DOUBLE_ONLY_SCALARS makes it an sm_89.
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "fpmix/half.h"

#ifdef FPMIX_REAL_BLAS
// The three functions that need a device are replaced below.
#define cublasLtCreate unused_create
#define cublasLtMatmul unused_matmul
#define cublasLtMatmulAlgoGetHeuristic unused_heuristic
#include <cublasLt.h>
#undef cublasLtCreate
#undef cublasLtMatmul
#undef cublasLtMatmulAlgoGetHeuristic

#include "blas.h"

#define SAME(ours, theirs) static_assert(int(fpmix::blas::ours) == int(theirs))
SAME(kTransposeA, CUBLASLT_MATMUL_DESC_TRANSA);
SAME(kTransposeB, CUBLASLT_MATMUL_DESC_TRANSB);
SAME(kScaleA, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER);
SAME(kScaleB, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER);
SAME(kFastAccumulation, CUBLASLT_MATMUL_DESC_FAST_ACCUM);
SAME(kModeA, CUBLASLT_MATMUL_DESC_A_SCALE_MODE);
SAME(kModeB, CUBLASLT_MATMUL_DESC_B_SCALE_MODE);
SAME(kMostWorkspace, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES);
SAME(kAlignmentA, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES);
SAME(kAlignmentD, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES);
SAME(kF32, CUDA_R_32F);
SAME(kF16, CUDA_R_16F);
SAME(kBF16, CUDA_R_16BF);
SAME(kE4M3, CUDA_R_8F_E4M3);
SAME(kE5M2, CUDA_R_8F_E5M2);
SAME(kComputeF32, CUBLAS_COMPUTE_32F);
SAME(kScalar, CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F);
SAME(kEvery32, CUBLASLT_MATMUL_MATRIX_SCALE_VEC32_UE8M0);
SAME(kEveryRow, CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F);
SAME(kEvery128, CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F);
SAME(kEverySquare, CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F);
static_assert(sizeof(fpmix::blas::Heuristic) == sizeof(cublasLtMatmulHeuristicResult_t));

template <class T>
static T of_product(void* product, int attribute) {
  T value;
  size_t size;
  const auto name = cublasLtMatmulDescAttributes_t(attribute);
  if (cublasLtMatmulDescGetAttribute(cublasLtMatmulDesc_t(product), name, &value, sizeof value, &size)) std::abort();
  return value;
}

template <class T>
static T of_matrix(void* matrix, int attribute) {
  T value;
  size_t size;
  const auto name = cublasLtMatrixLayoutAttribute_t(attribute);
  if (cublasLtMatrixLayoutGetAttribute(cublasLtMatrixLayout_t(matrix), name, &value, sizeof value, &size)) std::abort();
  return value;
}
#else
struct Descriptor {
  uint64_t attributes[64] = {};
};

template <class T>
static T of_product(void* product, int attribute) {
  T value;
  memcpy(&value, static_cast<Descriptor*>(product)->attributes + attribute, sizeof value);
  return value;
}
#define of_matrix of_product

extern "C" {
int cublasLtMatmulDescCreate(Descriptor** made, int compute, int scale) { return *made = new Descriptor, compute != 68 || scale; }
int cublasLtMatmulPreferenceCreate(Descriptor** made) { return *made = new Descriptor, 0; }
int cublasLtMatrixLayoutCreate(Descriptor** made, int type, uint64_t rows, uint64_t columns, int64_t stride) {
  return *made = new Descriptor{{uint64_t(type), 0, rows, columns, uint64_t(stride)}}, 0;
}
int cublasLtMatmulDescSetAttribute(Descriptor* d, int name, const void* value, size_t size) { return memcpy(d->attributes + name, value, size), 0; }
int cublasLtMatmulPreferenceSetAttribute(Descriptor* d, int name, const void* value, size_t size) { return memcpy(d->attributes + name, value, size), 0; }
int cublasLtMatmulDescDestroy(Descriptor* d) { return delete d, 0; }
int cublasLtMatmulPreferenceDestroy(Descriptor* d) { return delete d, 0; }
int cublasLtMatrixLayoutDestroy(Descriptor* d) { return delete d, 0; }
}
#endif

namespace {

constexpr int kNotSupported = 15;

// Column-major.
struct Matrix {
  explicit Matrix(void* m)
      : type(of_matrix<int32_t>(m, 0)), rows(of_matrix<int64_t>(m, 2)), columns(of_matrix<int64_t>(m, 3)), stride(of_matrix<int64_t>(m, 4)) {}
  int64_t type, rows, columns, stride;
};

double value_of(uint8_t code, bool e4m3) {
  const int bits = e4m3 ? 3 : 2, exponent = (code & 0x7f) >> bits, mantissa = code & ((1 << bits) - 1);
  if (e4m3 ? (code & 0x7f) == 0x7f : exponent == 31) return NAN;
  const int power = (exponent ? exponent : 1) - (e4m3 ? 7 : 15) - bits;
  return std::ldexp((code & 0x80 ? -1.0 : 1.0) * (mantissa + (exponent ? 1 << bits : 0)), power);
}

// The values of a K-by-outer operand, with its scales applied as cuBLASLt's manual lays them out.
std::vector<double> decoded(const Matrix& m, const uint8_t* data, const void* scales, int mode) {
  std::vector<double> values(m.rows * m.columns);
  const float* floats = static_cast<const float*>(scales);
  const int64_t blocks = (m.rows + 127) / 128;
  for (int64_t outer = 0; outer < m.columns; ++outer) {
    for (int64_t k = 0; k < m.rows; ++k) {
      double scale;
      if (mode == 2) {
        const int64_t tile = outer / 128 * blocks + k / 128;
        const int exponent = static_cast<const uint8_t*>(scales)[tile * 512 + outer % 32 * 16 + outer % 128 / 32 * 4 + k / 32 % 4];
        scale = exponent == 255 ? NAN : std::ldexp(1.0, exponent - 127);
      } else {
        scale = floats[mode == 3 ? outer : mode == 4 ? k / 128 * m.columns + outer : mode == 5 ? outer / 128 * ((blocks + 3) / 4 * 4) + k / 128 : 0];
      }
      values[outer * m.rows + k] = scale * value_of(data[outer * m.stride + k], m.type == 28);
    }
  }
  return values;
}

bool is_supported(void* product, const Matrix& a, const Matrix& b, const Matrix& d) {
  const int mode_a = of_product<int32_t>(product, 31), mode_b = of_product<int32_t>(product, 32);
  const bool modes = mode_a < 4 ? mode_a == mode_b : mode_b >= 4 && mode_a + mode_b < 10;
  return of_product<int32_t>(product, 3) == 1 && of_product<int32_t>(product, 4) == 0 && modes &&
         !(mode_a && std::getenv("BLAS_DOUBLE_ONLY_SCALARS")) && a.type >= 28 && b.type >= 28 && a.type + b.type < 58 &&
         a.rows == b.rows && d.rows == a.columns && d.columns == b.columns && (a.stride | b.stride | d.stride | d.columns) % 16 == 0;
}

}  // namespace

extern "C" {

int cublasLtCreate(void** handle) { return *handle = handle, 0; }

int cublasLtMatmulAlgoGetHeuristic(void*, void* product, void* a, void* b, void*, void* d, void*, int, void*, int* found) {
  *found = is_supported(product, Matrix(a), Matrix(b), Matrix(d));
  return *found ? 0 : kNotSupported;
}

int cublasLtMatmul(void*, void* product, const float* alpha, const uint8_t* a_data, void* a_layout, const uint8_t* b_data,
                   void* b_layout, const float* beta, const void*, void*, char* out, void* d_layout, const void*,
                   char* workspace, size_t workspace_bytes, void*) {
  const Matrix a(a_layout), b(b_layout), d(d_layout);
  if (*beta != 0 || (uintptr_t(a_data) | uintptr_t(b_data) | uintptr_t(out) | uintptr_t(workspace)) % 16) return kNotSupported;
  workspace[0] = workspace[workspace_bytes - 1] = 0x55;
  const auto left = decoded(a, a_data, of_product<const void*>(product, 17), of_product<int32_t>(product, 31));
  const auto right = decoded(b, b_data, of_product<const void*>(product, 18), of_product<int32_t>(product, 32));
  for (int64_t j = 0; j < d.columns; ++j) {
    for (int64_t i = 0; i < d.rows; ++i) {
      double sum = 0;
      for (int64_t k = 0; k < a.rows; ++k) sum += left[i * a.rows + k] * right[j * a.rows + k];
      const float value = *alpha * float(sum);
      const uint16_t half = d.type == 2 ? fpmix::encode_f16(value) : fpmix::encode_bf16(value);
      if (d.type == 0) memcpy(out + (j * d.stride + i) * 4, &value, 4);
      else memcpy(out + (j * d.stride + i) * 2, &half, 2);
    }
  }
  return 0;
}
}
