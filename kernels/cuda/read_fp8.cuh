// How a block reads the values of an FP8 tensor, a chunk at a time.
//
// Runs are cut from the tensor as it lies in memory, whatever its rows' length, so that they are aligned.
#pragma once

#include "access.cuh"
#include "flattened.cuh"
#include "launch.cuh"

namespace fpmix {

// A thread has this many runs of a chunk, and loads them all before it uses one.
constexpr int kRunsInFlight = 4;

// A tensor to be read in runs of kRun values, with what every thread would otherwise work out for itself.
template <int kRun>
struct Fp8Reading {
  static_assert(kRun <= 32, "a run must not reach a third tile");
  static constexpr int kStep = kThreads * kRun;  // from one run of a thread to its next
  static constexpr int kChunk = kStep * kRunsInFlight;

  Fp8Reading() = default;
  explicit Fp8Reading(const fpmix_qtensor& tensor) {
    const fpmix_qtensor q = flattened(tensor);
    data = q.data, scale = q.scale, format = int(q.format);
    batch = q.batch, size = q.rows * q.columns, columns = q.columns;
    tiles_across = tile_count(q.columns, q.tile_columns);
    tiles = tile_count(q.rows, q.tile_rows) * tiles_across;
    row_shift = q.tile_rows == 128 ? 7 : 0;
    column_shift = q.tile_columns == 128 ? 7 : q.tile_columns == 32 ? 5 : 63;
    tile_mask = q.tile_columns ? int(q.tile_columns) - 1 : 0;
    even = columns % kRun == 0 && is_aligned<kRun / 4>(data);
    step_rows = columns ? int(kStep / columns) : 0;
    step_columns = columns ? int(kStep % columns) : 0;
  }

  __host__ __device__ int64_t chunks_of_matrix() const { return divide_up(size, kChunk); }
  int64_t chunks() const { return batch * chunks_of_matrix(); }

  __device__ int64_t tile_at(int64_t row, int64_t column) const { return (row >> row_shift) * tiles_across + (column >> column_shift); }

  const uint8_t* data;
  const float* scale;
  int64_t batch;
  int64_t size, columns, tiles, tiles_across;  // of one matrix
  int format, row_shift, column_shift, tile_mask, step_rows, step_columns;
  bool even;  // every run is aligned, and lies within a tile
};

// Where a thread's run starts in its matrix.
struct Place {
  template <int kRun>
  __device__ Place(const Fp8Reading<kRun>& q, int64_t at) : row(at < q.columns ? 0 : at / q.columns), column(at - row * q.columns) {}

  template <int kRun>
  __device__ void move_to_next_run(const Fp8Reading<kRun>& q) {
    row += q.step_rows, column += q.step_columns;
    if (column >= q.columns) column -= q.columns, ++row;
  }

  int64_t row, column;
};

template <int kWords>
FPMIX_DEVICE void unpack_fp8(int format, const uint32_t (&words)[kWords], float (&x)[4 * kWords]) {
  if (format == FPMIX_E4M3) unpack_fp8<FPMIX_E4M3>(words, x);
  else unpack_fp8<FPMIX_E5M2>(words, x);
}

// Calls use(at, value) for each value of the run that starts at `at` in this matrix.
template <int kRun, class Use>
FPMIX_DEVICE void read_singly(const Fp8Reading<kRun>& q, int64_t matrix, int64_t at, Use use) {
  Place place(q, at);
#pragma unroll 1
  for (const int64_t end = smaller(at + kRun, q.size); at < end; ++at) {
    const float scale = q.scale[matrix * q.tiles + q.tile_at(place.row, place.column)];
    const uint8_t code = q.data[matrix * q.size + at];
    use(matrix * q.size + at, q.format == FPMIX_E4M3 ? decode_fp8<FPMIX_E4M3>(code, scale) : decode_fp8<FPMIX_E5M2>(code, scale));
    if (++place.column == q.columns) place.column = 0, ++place.row;
  }
}

// For runs that all exist, are aligned, and lie within a tile each.
template <int kRun, class UseRun>
FPMIX_DEVICE void read_even_runs(const Fp8Reading<kRun>& q, int64_t matrix, int64_t first, UseRun use_run) {
  const int64_t start = matrix * q.size + first;
  const float* grid = q.scale + matrix * q.tiles;
  uint32_t words[kRunsInFlight][kRun / 4];
  float scales[kRunsInFlight];
  Place place(q, first);
  FPMIX_EACH(run, kRunsInFlight) {
    load_aligned(q.data + start + run * q.kStep, words[run]);
    scales[run] = grid[q.tile_at(place.row, place.column)];
    place.move_to_next_run(q);
  }
  FPMIX_EACH(run, kRunsInFlight) {
    float x[kRun];
    unpack_fp8(q.format, words[run], x);
    FPMIX_EACH(i, kRun) x[i] *= scales[run];
    use_run(start + run * q.kStep, x);
  }
}

template <int kRun, class UseRun, class UseOne>
FPMIX_DEVICE void read_any_runs(const Fp8Reading<kRun>& q, int64_t matrix, int64_t first, UseRun use_run, UseOne use_one) {
  const int64_t start = matrix * q.size + first;
  const float* grid = q.scale + matrix * q.tiles;
  const int left = within(q.size - first, q.kChunk);
  uint32_t words[kRunsInFlight][kRun / 4];
  float scales[kRunsInFlight][2];
  int in_first_tile[kRunsInFlight] = {};  // stays 0 for a run that is absent, or not in one row
  unsigned across_rows = 0;
  Place place(q, first);
  FPMIX_EACH(run, kRunsInFlight) {
    if (run * q.kStep >= left) continue;
    if (place.column + kRun <= q.columns) {
      load_words<uint8_t>(q.data + start, run * q.kStep, kRun, words[run]);
      const float* scale = grid + q.tile_at(place.row, place.column);
      in_first_tile[run] = q.tile_mask ? (~int(place.column) & q.tile_mask) + 1 : kRun;
      scales[run][0] = scale[0];
      scales[run][1] = scale[in_first_tile[run] < kRun];
    } else {
      across_rows |= 1u << run;
    }
    place.move_to_next_run(q);
  }
  FPMIX_EACH(run, kRunsInFlight) {
    if (!in_first_tile[run]) continue;
    float x[kRun];
    unpack_fp8(q.format, words[run], x);
    FPMIX_EACH(i, kRun) x[i] *= i < in_first_tile[run] ? scales[run][0] : scales[run][1];
    use_run(start + run * q.kStep, x);
  }
#pragma unroll 1
  for (int run = 0; across_rows >> run; ++run) {
    if (across_rows >> run & 1) read_singly(q, matrix, first + run * q.kStep, use_one);
  }
}

// Calls use_run(at, values) for each of this thread's runs that lies in one row, and use_one(at, value) for each value of
// its others.
template <int kRun, class UseRun, class UseOne>
FPMIX_DEVICE void read_chunk(const Fp8Reading<kRun>& q, int64_t chunk, UseRun use_run, UseOne use_one) {
  int64_t matrix = 0;
  if (q.batch > 1) matrix = chunk / q.chunks_of_matrix(), chunk %= q.chunks_of_matrix();
  const int64_t first = chunk * q.kChunk + threadIdx.x * kRun;
  if (q.even && (chunk + 1) * q.kChunk <= q.size) read_even_runs(q, matrix, first, use_run);
  else read_any_runs(q, matrix, first, use_run, use_one);
}

}  // namespace fpmix
