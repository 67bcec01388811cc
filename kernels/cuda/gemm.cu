// The FP8 product: pads the operands and lays out their scales as cuBLASLt wants them, in the workspace.
#include "blas.h"
#include "blas_scales.cuh"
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

// Padding gets a scale of 1.
__global__ void __launch_bounds__(kThreads)
    lay_out_scales(const __grid_constant__ fpmix_qtensor q, Mode mode, int64_t count, void* out) {
  const int64_t i = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (i >= count) return;
  if (mode == blas::kEveryRow) {
    static_cast<float*>(out)[i] = i < q.rows ? *scales_of_row(q, 0, i) : 1.0f;
    return;
  }
  const int64_t height = mode == blas::kEverySquare ? 128 : 1, width = mode == blas::kEvery32 ? 32 : 128;
  const BlasLayout layout = blas_layout(q.rows, q.columns, height, width);
  const int64_t grid_row = i % layout.grid_rows, grid_column = i / layout.grid_rows;
  const int64_t row = grid_row * height, column = grid_column * width;
  const float scale = row < q.rows && column < q.columns ? scales_of_row(q, 0, row)[tile_index(column, q.tile_columns)] : 1.0f;
  store_blas_scale(layout, out, grid_row, grid_column, scale);
}

Mode own_mode(const fpmix_qtensor& q) {
  if (!q.tile_columns) return q.tile_rows ? blas::kEveryRow : blas::kScalar;
  return q.tile_columns == 32 ? blas::kEvery32 : q.tile_rows == 1 ? blas::kEvery128 : blas::kEverySquare;
}

}  // namespace
}  // namespace fpmix

using namespace fpmix;

int64_t fpmix_matmul_workspace(const fpmix_qtensor* a, const fpmix_qtensor* b, int64_t type) {
  return Plan(*a, *b, type).bytes;
}

fpmix_error fpmix_matmul_nt(const fpmix_qtensor* a, const fpmix_qtensor* b, void* out, int64_t type, int64_t flags,
                            const fpmix_context* context) {
  if (fpmix_error error = check_matmul(a, b, out, type, flags)) return error;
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
    if (q.blas_scale && uintptr_t(q.blas_scale) % 16 == 0 && own_mode(q) == plan.modes[i]) {
      operands[i].scale = q.blas_scale;
    } else if (void* scales = workspace + plan.scales[i]; plan.scales[i]) {
      const int64_t count = plan.scale_counts[i];
      queue.launch(lay_out_scales, divide_up(count, kThreads), q, plan.modes[i], count, scales);
      operands[i].scale = scales;
    }
  }
  void* result = plan.out ? workspace + plan.out : out;
  if (!queue.error()) queue.fail(blas::multiply(operands[0], operands[1], plan.k, result, type, flags != 0, *context));
  const int64_t line = b->rows * bytes_of(type);
  if (plan.out) queue.copy_rows(out, line, result, plan.rows[1] * bytes_of(type), line, a->rows);
  return queue.error();
}
