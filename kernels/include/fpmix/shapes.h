// Sizes of types and of scale grids, and the checks on them that every device's kernels share.
#pragma once

#include "fpmix/abi.h"
#include "fpmix/lanes.h"

namespace fpmix {

FPMIX_INLINE bool is_float(int64_t type) { return type == FPMIX_F32 || type == FPMIX_F16 || type == FPMIX_BF16; }

FPMIX_INLINE bool is_fp8(int64_t type) { return type == FPMIX_E4M3 || type == FPMIX_E5M2; }

FPMIX_INLINE int64_t bytes_of(int64_t type) {
  return type == FPMIX_NONE ? 0 : type == FPMIX_F64 ? 8 : type == FPMIX_F32 ? 4 : is_float(type) || type == FPMIX_I16 ? 2 : 1;
}

FPMIX_INLINE int64_t divide_up(int64_t size, int64_t part) { return (size + part - 1) / part; }

FPMIX_INLINE int64_t round_up(int64_t size, int64_t part) { return divide_up(size, part) * part; }

// A tile of 0 spans its whole axis.
FPMIX_INLINE int64_t tile_count(int64_t size, int64_t tile) { return tile ? divide_up(size, tile) : 1; }

FPMIX_INLINE int64_t tile_index(int64_t position, int64_t tile) {
  return tile ? position >> __builtin_ctzll(tile) : 0;
}

FPMIX_INLINE int64_t scale_count(const fpmix_qtensor& q) {
  return q.tile_rows ? q.batch * tile_count(q.rows, q.tile_rows) * tile_count(q.columns, q.tile_columns) : 1;
}

// The scales along one row of one matrix.
FPMIX_INLINE float* scales_of_row(const fpmix_qtensor& q, int64_t matrix, int64_t row) {
  if (!q.tile_rows) return q.scale;
  const int64_t grid_row = tile_index(q.rows + q.tile_rows - 1, q.tile_rows) * matrix + tile_index(row, q.tile_rows);
  return q.scale + grid_row * (tile_index(q.columns - 1, q.tile_columns) + 1);
}

FPMIX_INLINE fpmix_error validate(const fpmix_qtensor& q) {
  if (!is_fp8(q.format)) return "unknown FP8 format";
  if (q.batch < 0 || q.rows < 0 || q.columns < 0) return "negative size";
  const int64_t width = q.tile_columns;
  const bool known = q.tile_rows == 1 ? width == 0 || width == 32 || width == 128
                                      : q.tile_rows == width && (width == 0 || width == 128);
  if (!known) return "unknown tile";
  return (!q.data && q.batch && q.rows && q.columns) || (!q.scale && scale_count(q)) ? "null buffer" : nullptr;
}

FPMIX_INLINE fpmix_error validate(const fpmix_adam_item& item) {
  const bool coded = item.v_type == FPMIX_U8 || item.v_type == FPMIX_I16, fp8 = item.grad_type == FPMIX_E4M3;
  if (!is_float(item.weight_type) || !(is_float(item.grad_type) || fp8) || !(coded || item.v_type == FPMIX_F32)) {
    return "adam: unknown type";
  }
  if (item.rows < 0 || item.columns < 0) return "adam: negative size";
  const bool missing = !item.weight || !item.grad || !item.m || !item.v || (fp8 && !item.grad_scale) ||
                       (coded && (!item.m_scale || !item.v_scale));
  return !item.settings || !item.steps_taken || (missing && item.rows && item.columns) ? "adam: null buffer" : nullptr;
}

}  // namespace fpmix
