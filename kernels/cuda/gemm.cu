// The FP8 product: pads the operands and lays out their scales as cuBLASLt wants them, in the workspace.
#include "blas.h"
#include "launch.cuh"

namespace fpmix {
namespace {

using blas::Mode;

// Where each part lies in the workspace. An offset of 0 means that the caller's own array serves.
struct Plan {
  Plan(const fpmix_qtensor& a, const fpmix_qtensor& b, int64_t type) {
    const fpmix_qtensor* operands[] = {&a, &b};
    // Both need one kind of scale, so the coarser is repeated. At most one may keep squares.
    const int64_t width = a.tile_columns == 32 || b.tile_columns == 32 ? 32 : larger(a.tile_columns, b.tile_columns);
    const Mode shared = width == 32 ? blas::kEvery32 : width ? blas::kEvery128 : a.tile_rows || b.tile_rows ? blas::kEveryRow : blas::kScalar;
    modes[1] = width == 128 && b.tile_rows == 128 ? blas::kEverySquare : shared;
    modes[0] = width == 128 && a.tile_rows == 128 && modes[1] == shared ? blas::kEverySquare : shared;
    k = round_up(a.columns, width ? 128 : 16);
    for (int i = 0; i < 2; ++i) {
      rows[i] = round_up(operands[i]->rows, width ? 128 : 16);
      data[i] = rows[i] == operands[i]->rows && k == a.columns ? 0 : take(rows[i] * k);
      scale_counts[i] = modes[i] == blas::kEverySquare ? rows[i] / 128 * round_up(k / 128, 4)
                        : width                        ? rows[i] * (k / width)
                        : shared == blas::kEveryRow    ? rows[i]
                                                       : 0;
      scales[i] = scale_counts[i] ? take(scale_counts[i] * (width == 32 ? 1 : 4)) : 0;
    }
    out = rows[0] == a.rows && rows[1] == b.rows ? 0 : take(rows[0] * rows[1] * bytes_of(type));
  }

  int64_t take(int64_t size) { return (bytes += round_up(size, 256)) - round_up(size, 256); }

  int64_t bytes = blas::kWorkspace, k, rows[2], data[2], scales[2], scale_counts[2], out;
  Mode modes[2];
};

// `rows` and `k` are padded. Padding gets a scale of 1.
__global__ void __launch_bounds__(kThreads)
    lay_out_scales(const __grid_constant__ fpmix_qtensor q, Mode mode, int64_t rows, int64_t k, int64_t count, void* out) {
  const int64_t i = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (i >= count) return;
  int64_t row = i % rows, column = i / rows * 128;  // one row of scales after another, for each 128 of K
  if (mode == blas::kEverySquare) {
    const int64_t stride = round_up(k / 128, 4);
    row = i / stride * 128, column = i % stride * 128;
  } else if (mode == blas::kEvery32) {
    // 512 bytes for each 128 rows and 4 tiles, as [row % 32][row / 32][tile].
    row = i / 512 / (k / 128) * 128 + i % 16 / 4 * 32 + i % 512 / 16;
    column = i / 512 % (k / 128) * 128 + i % 4 * 32;
  }
  const float scale = row < q.rows && column < q.columns ? scales_of_row(q, 0, row)[tile_index(column, q.tile_columns)] : 1.0f;
  // As UE8M0, a power of two is its exponent field, and NaN's is all ones.
  if (mode == blas::kEvery32) static_cast<uint8_t*>(out)[i] = bits_of(scale) & 0x807fffffu ? 0xff : bits_of(scale) >> 23;
  else static_cast<float*>(out)[i] = scale;
}

}  // namespace
}  // namespace fpmix

using namespace fpmix;

int64_t fpmix_matmul_workspace(const fpmix_qtensor* a, const fpmix_qtensor* b, int64_t type) {
  return Plan(*a, *b, type).bytes;
}

fpmix_error fpmix_matmul_nt(const fpmix_qtensor* a, const fpmix_qtensor* b, void* out, int64_t type,
                            const fpmix_context* context) {
  if (fpmix_error error = check_matmul(a, b, out, type)) return error;
  if (!a->rows || !b->rows) return nullptr;
  const Plan plan(*a, *b, type);
  if (!has_workspace(context, plan.bytes)) return "the workspace is too small, or not aligned";
  if ((uintptr_t(a->data) | uintptr_t(b->data) | uintptr_t(out)) % 16) return "an FP8 product's arrays must be aligned to 16 bytes";
  Queue queue(context);
  if (!a->columns) {
    queue.clear(out, a->rows * b->rows * bytes_of(type));
    return queue.error();
  }

  char* workspace = static_cast<char*>(context->workspace);
  blas::Operand operands[2];
  for (int i = 0; i < 2; ++i) {
    const fpmix_qtensor& q = i ? *b : *a;
    operands[i] = {q.data, q.scale, q.format, plan.rows[i], plan.modes[i]};
    if (char* padded = workspace + plan.data[i]; plan.data[i]) {
      queue.clear(padded, plan.rows[i] * plan.k);
      queue.copy_rows(padded, plan.k, q.data, q.columns, q.columns, q.rows);
      operands[i].data = padded;
    }
    if (void* scales = workspace + plan.scales[i]; plan.scales[i]) {
      const int64_t count = plan.scale_counts[i];
      queue.launch(lay_out_scales, divide_up(count, kThreads), q, plan.modes[i], plan.rows[i], plan.k, count, scales);
      operands[i].scale = scales;
    }
  }
  void* result = plan.out ? workspace + plan.out : out;
  if (!queue.error()) queue.fail(blas::multiply(operands[0], operands[1], plan.k, result, type, *context));
  const int64_t line = b->rows * bytes_of(type);
  if (plan.out) queue.copy_rows(out, line, result, plan.rows[1] * bytes_of(type), line, a->rows);
  return queue.error();
}
