// The inner loops of the FP8 product.
//
// A block of `a` is decoded into L2. Each panel of `b` is decoded into L1 just before its one use.
// Scales are applied in decoding; as powers of two they leave every product exact. Each sum runs
// over K in order, so no result depends on the blocking, the threads or the vector width.
#pragma once

#include "bytes.h"

namespace fpmix {
namespace {

// The sums that the registers hold: kPanelRows by kPanelColumns.
constexpr int kPanelColumns = kLanes == 16 ? 32 : 16;
constexpr int kPanelVectors = kPanelColumns / kLanes;
#if defined(__aarch64__)
constexpr int kPanelRows = 5;
#else
constexpr int kPanelRows = kLanes == 16 ? 12 : kLanes == 8 ? 6 : 2;
#endif

// The height of the next panel of `a`. The last two share their rows: a thin one would wait on its own sums.
FPMIX_INLINE int64_t panel_height(int64_t rows_left) {
  return rows_left <= kPanelRows ? rows_left : rows_left < 2 * kPanelRows ? (rows_left + 1) / 2 : kPanelRows;
}

// Packs `depth` columns of a panel's rows, 16 of each in turn, to be read as one stream.
template <int kFormat>
void pack_a(const fpmix_qtensor a, int64_t row, int64_t height, int64_t k, int64_t depth, float* packed) {
  for (int64_t r = 0; r < height; ++r) {
    const float* scales = scales_of_row(a, 0, row + r);
    const uint8_t* from = a.data + (row + r) * a.columns;
    for (int64_t j = 0; j < depth; j += kGroup) {
      uint8_t spare[kGroup];
      prefetch(from + k + j, height * a.columns);
      const uint8_t* codes = whole_group(from + k + j, a.columns - k - j, spare);
      const Floats scale = splat<Floats>(scales[tile_index(k + j, a.tile_columns)]);
      for (int i = 0; i < kGroup; i += 16) {
        Floats* to = reinterpret_cast<Floats*>(packed + (j + i) * height + 16 * r);
        decode_16<kFormat>(codes + i, [&](int) { return scale; }, to);
      }
    }
  }
}

// Packs the transpose of `depth` columns of kPanelColumns rows. `ahead` is the distance to the next ones.
template <int kFormat>
void pack_b(const fpmix_qtensor b, int64_t row, int64_t k, int64_t depth, int64_t ahead, Floats* packed) {
  for (int part = 0; part < kPanelColumns; part += 16) {
    const int64_t first = smaller(row + part, b.rows - 1), rows = smaller<int64_t>(b.rows - first, 16);
    const float* first_scale = scales_of_row(b, 0, first);
    const int64_t scale_stride = b.tile_rows == 1 ? tile_count(b.columns, b.tile_columns) : 0;
    Floats scales[16 / kLanes] = {};
    for (int64_t j = 0, tile = -1; j < depth; j += kGroup) {
      if (const int64_t next = tile_index(k + j, b.tile_columns); next != tile) {
        tile = next;
        for (int r = 0; r < rows; ++r) scales[r / kLanes][r % kLanes] = first_scale[r * scale_stride + tile];
      }
      const uint8_t* from = b.data + first * b.columns + k + j;
      for (int r = j / kGroup % 2; r < 16; r += 2) prefetch(from, r * b.columns + ahead);
      const Transposed codes(from, b.columns, rows, b.columns - k - j);
#pragma GCC unroll 32
      for (int i = 0; i < kGroup; ++i) {
        decode_16<kFormat>(codes.column(i), [&](int v) { return scales[v]; }, packed + (j + i) * kPanelVectors + part / kLanes);
      }
    }
  }
}

template <int kRows>
void multiply_panels(const float* a, const Floats* b, int64_t depth, Floats* sums, bool first) {
  Floats kept[kRows * kPanelVectors];
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kPanelVectors; ++i) kept[i] = first ? Floats{} : sums[i];
  for (int line = 0; line < int(sizeof kept); line += 64) prefetch(sums, sizeof kept + line);
  for (const Floats* end = b + depth * kPanelVectors; b != end; a += 16 * kRows) {
#pragma GCC unroll 16
    for (int k = 0; k < 16; ++k, b += kPanelVectors) {
      if (k < kRows) __builtin_prefetch(a + 16 * (2 * kRows + k));
#pragma GCC unroll 16
      for (int r = 0; r < kRows; ++r) {
        const Floats x = splat<Floats>(a[16 * r + k]);
#pragma GCC unroll 4
        for (int v = 0; v < kPanelVectors; ++v) {
          kept[r * kPanelVectors + v] = add_exact_product(kept[r * kPanelVectors + v], x, b[v]);
        }
      }
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kPanelVectors; ++i) sums[i] = kept[i];
}

template <int kRows = kPanelRows, class... Arguments>
FPMIX_INLINE void multiply_rows(int64_t rows, Arguments... arguments) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return multiply_rows<kRows - 1>(rows, arguments...);
  }
  multiply_panels<kRows>(arguments...);
}

template <int kType>
void write_panel(const Floats* sums, int64_t rows, int64_t columns, char* out, int64_t stride) {
  for (int64_t r = 0; r < rows; ++r) {
    store_some<kType, kPanelVectors>(out + r * stride * kBytes<kType>, sums + r * kPanelVectors, columns);
  }
}

void multiply_block(const fpmix_qtensor& a, const fpmix_qtensor& b, const Block& block, char* out, int64_t type) {
  const auto pack_rows = a.format == FPMIX_E4M3 ? pack_a<FPMIX_E4M3> : pack_a<FPMIX_E5M2>;
  const auto pack_columns = b.format == FPMIX_E4M3 ? pack_b<FPMIX_E4M3> : pack_b<FPMIX_E5M2>;
  const auto write = dispatch_float(type, [](auto t) { return write_panel<decltype(t)::value>; });
  const int64_t total = round_up(a.columns, kGroup);
  alignas(64) Floats panel[kChunkDepth * kPanelVectors];

  for (int64_t begin = 0; begin < total; begin += block.depth) {
    const int64_t end = smaller(begin + block.depth, total);
    // Calls body(row, height, packed) for each panel of `a` in the chunk of K that starts at k.
    const auto for_panels = [&](int64_t k, int64_t depth, auto body) {
      for (int64_t r = 0, height; r < block.rows; r += height) {
        height = panel_height(block.rows - r);
        body(r, height, block.packed + (k - begin) * block.rows + r * depth);
      }
    };
    for (int64_t k = begin; k < end; k += kChunkDepth) {
      const int64_t depth = smaller<int64_t>(end - k, kChunkDepth);
      for_panels(k, depth, [&](int64_t r, int64_t height, float* packed) {
        pack_rows(a, block.row + r, height, k, depth, packed);
      });
    }
    for (int64_t c = 0; c < block.columns; c += kPanelColumns) {
      // If all of K is packed, a panel's sums are done with before the next one's start.
      Floats* sums = reinterpret_cast<Floats*>(block.sums + (block.depth < total ? c * block.rows : 0));
      for (int64_t k = begin; k < end; k += kChunkDepth) {
        const int64_t depth = smaller<int64_t>(end - k, kChunkDepth);
        const int64_t ahead = k + depth < end ? depth : kPanelColumns * b.columns + begin - k;
        pack_columns(b, block.column + c, k, depth, ahead, panel);
        for_panels(k, depth, [&](int64_t r, int64_t height, const float* packed) {
          multiply_rows(height, packed, panel, depth, sums + r * kPanelVectors, k == 0);
        });
      }
      if (end == total) {
        write(sums, block.rows, block.columns - c, out + (block.row * b.rows + block.column + c) * bytes_of(type), b.rows);
      }
    }
  }
}

}  // namespace
}  // namespace fpmix
