// The cast to FP8.
//
// A block holds a square of the input in registers, and makes both outputs of it. Tiles that reach beyond a square
// need a first pass, which gathers their scales in the scale arrays themselves.
#include <utility>

#include "blas_scales.cuh"
#include "flattened.cuh"
#include "square.cuh"

namespace fpmix {
namespace {

enum Side { kStraight, kTransposed };

// Where an output's scales come from.
enum Source { kUnwanted, kMeasured, kGathered, kGiven };

struct Output {
  fpmix_qtensor q;
  BlasLayout blas;
  const float* known;  // the gathered or given scales
  Source source;
  bool gathers;    // the first pass works for this output
  bool one_scale;  // a square lies within one tile
};

struct Job {
  const void* x;
  int64_t type;
  fpmix_qtensor shape;  // of x
  Output outputs[2];
  unsigned squares, down, across;
  bool folded;  // a square is 128 * 128 values of one row
};

FPMIX_DEVICE Corner corner_of(const Job& job, unsigned square) {
  const int64_t width = job.folded ? kSide * kSide : kSide, height = job.folded ? 1 : kSide;
  const unsigned band = square / job.across;
  return {band / job.down, band % job.down * height, square % job.across * width};
}

FPMIX_DEVICE Corner on_side(int side, const Corner& corner) {
  return side == kTransposed ? Corner{corner.matrix, corner.column, corner.row} : corner;
}

// The value in one side's i-th line, at j along it.
template <int kOn>
FPMIX_DEVICE float value_at(const Patch& x, int i, int j) {
  return kOn == kTransposed ? x[j][i] : x[i][j];
}

// The transpose's lines are the input's columns, so a thread's band and part change places there.
FPMIX_DEVICE int band_on(int side) { return side == kTransposed ? own_part() : own_band(); }
FPMIX_DEVICE int part_on(int side) { return side == kTransposed ? own_band() : own_part(); }

// A line has up to four tiles, so it has a scale for each quarter.
constexpr int kQuarters = 4, kQuarter = kSide / kQuarters, kQuarterParts = kParts / kQuarters;

// A word for each line of a square. The gap puts the same line of neighbouring arrays in different banks.
struct alignas(16) PerLine {
  uint32_t of_line[kSide + 4];
};

// The largest magnitudes in a square: of each part of each side's lines, or else of all that each warp holds.
struct Magnitudes {
  PerLine of_part[2][kParts];
  uint32_t of_warp[kThreads / 32];
};

template <int kOn>
FPMIX_DEVICE void measure_parts(const Patch& x, Magnitudes& magnitudes) {
  uint32_t amax[kPart] = {};
  FPMIX_EACH(i, kPart) FPMIX_EACH(j, kPart) amax[i] = larger(amax[i], magnitude_bits(value_at<kOn>(x, i, j)));
  store_aligned(magnitudes.of_part[kOn][part_on(kOn)].of_line + band_on(kOn) * kPart, amax);
}

FPMIX_DEVICE void measure_warp(const Patch& x, Magnitudes& magnitudes) {
  uint32_t amax = 0;
  FPMIX_EACH(i, kPart) FPMIX_EACH(j, kPart) amax = larger(amax, magnitude_bits(x[i][j]));
  for (int distance = 16; distance; distance /= 2) amax = larger(amax, __shfl_xor_sync(~0u, amax, distance));
  if (threadIdx.x % 32 == 0) magnitudes.of_warp[threadIdx.x / 32] = amax;
}

// Measures what the chosen sides need. The whole block must call it.
FPMIX_DEVICE void measure(const Job& job, bool straight, bool transposed, const Patch& x, Magnitudes& magnitudes) {
  if (!straight && !transposed) return;
  const bool straight_is_one = job.outputs[kStraight].one_scale, transposed_is_one = job.outputs[kTransposed].one_scale;
  if (straight && !straight_is_one) measure_parts<kStraight>(x, magnitudes);
  if (transposed && !transposed_is_one) measure_parts<kTransposed>(x, magnitudes);
  if ((straight && straight_is_one) || (transposed && transposed_is_one)) measure_warp(x, magnitudes);
  __syncthreads();
}

// Each thread looks after the scales of one line of one side.
static_assert(kThreads == 2 * kSide, "the threads must cover both sides' lines");
FPMIX_DEVICE int tended_side() { return threadIdx.x / kSide; }
FPMIX_DEVICE int tended_line() { return threadIdx.x % kSide; }

// The tiles on that line.
struct Tiles {
  __device__ Tiles(const Job& job, const Corner& corner) : output(job.outputs[tended_side()]) {
    const fpmix_qtensor& q = output.q;
    const Corner start = on_side(tended_side(), corner);
    // Where all lines share a scale, each reads it as the first line does.
    const int line = output.one_scale ? 0 : tended_line();
    row = start.row + (job.folded ? 0 : line);
    column = start.column + (job.folded ? line * kSide : 0);
    const int length = row < q.rows ? within(q.columns - column, kSide) : 0;
    count = q.tile_columns == kQuarter ? (length + kQuarter - 1) / kQuarter : length > 0;
    index = scales_of_row(q, start.matrix, row) - q.scale + tile_index(column, q.tile_columns);
    speaks_for_square = line == tended_line();
    start_here = (q.tile_columns || column == 0) && (q.tile_rows || (start.matrix == 0 && row == 0));
  }

  const Output& output;
  int64_t row, column;     // of the line's first value
  int64_t index;           // of the first tile's scale
  int count;               // 0 for a line beyond the edge
  bool speaks_for_square;  // no other thread of the block does so for these tiles
  bool start_here;         // and not in an earlier square
};

// The largest magnitude of each of those tiles, as far as it lies in this square.
FPMIX_DEVICE void largest_in_tiles(const Output& output, const Magnitudes& magnitudes, uint32_t (&amax)[kQuarters]) {
  FPMIX_EACH(t, kQuarters) amax[t] = 0;
  if (output.one_scale) {
    FPMIX_EACH(warp, kThreads / 32) amax[0] = larger(amax[0], magnitudes.of_warp[warp]);
    return;
  }
  FPMIX_EACH(part, kParts) {
    uint32_t& of_quarter = amax[part / kQuarterParts];
    of_quarter = larger(of_quarter, magnitudes.of_part[tended_side()][part].of_line[tended_line()]);
  }
  if (output.q.tile_columns != kQuarter) amax[0] = larger(larger(amax[0], amax[1]), larger(amax[2], amax[3]));
}

// A scale grows with its magnitude, so the largest of the squares' scales is the tile's. The exception is the scale of
// zeros, which is 1: they add nothing here, and the second pass reads a gathered 0 as 1.
__global__ void __launch_bounds__(kThreads, 2) gather_kernel(const __grid_constant__ Job job) {
  __shared__ Magnitudes magnitudes;
  // Backwards, so that the second pass starts on what is still in the L2 cache.
  const Corner corner = corner_of(job, job.squares - 1 - blockIdx.x);
  Patch x;
  load_patch(job.x, job.type, Lines(job.shape, corner, job.folded), x);
  measure(job, job.outputs[kStraight].gathers, job.outputs[kTransposed].gathers, x, magnitudes);

  if (!job.outputs[tended_side()].gathers) return;
  const Tiles tiles(job, corner);
  if (!tiles.count || !tiles.speaks_for_square) return;
  uint32_t amax[kQuarters];
  largest_in_tiles(tiles.output, magnitudes, amax);
  const fpmix_qtensor& q = tiles.output.q;
  if (amax[0] >= kSmallestNormalBits) {
    atomicMax(reinterpret_cast<uint32_t*>(q.scale + tiles.index), bits_of(scale_for(amax[0], q.format)));
  }
}

// Tiles beyond the edge get 1, which is also cuBLASLt's padding.
FPMIX_DEVICE void find_scales(const Tiles& tiles, const Magnitudes& magnitudes, float (&scales)[kQuarters]) {
  const Output& output = tiles.output;
  if (output.source == kMeasured) {
    uint32_t amax[kQuarters];
    largest_in_tiles(output, magnitudes, amax);
    FPMIX_EACH(t, kQuarters) scales[t] = scale_for(amax[t], output.q.format);
    return;
  }
  FPMIX_EACH(t, kQuarters) scales[t] = t < tiles.count ? output.known[tiles.index + t] : 1.0f;
  if (output.source == kGiven) {
    FPMIX_EACH(t, kQuarters) scales[t] = checked_scale(scales[t]);
  } else if (scales[0] == 0) {
    // Another block may be storing this 1 meanwhile. Whichever value is read, the result is the same.
    scales[0] = 1.0f;
  }
}

FPMIX_DEVICE void store_blas_scales(const Tiles& tiles, const float (&scales)[kQuarters]) {
  const fpmix_qtensor& q = tiles.output.q;
  const BlasLayout& layout = tiles.output.blas;
  const int64_t row = tile_index(tiles.row, q.tile_rows), column = tile_index(tiles.column, q.tile_columns);
  if (layout.ue8m0) {
    FPMIX_EACH(t, kQuarters) store_blas_scale(layout, q.blas_scale, row, column + t, scales[t]);
    return;
  }
  store_blas_scale(layout, q.blas_scale, row, column, scales[0]);
  // The grid may go on past the last square of a row.
  if (tiles.column + kSide >= q.columns) {
    for (int64_t beyond = column + 1; beyond < layout.grid_columns; ++beyond) store_blas_scale(layout, q.blas_scale, row, beyond, 1.0f);
  }
}

FPMIX_DEVICE void store_scales(const Tiles& tiles, const float (&scales)[kQuarters]) {
  if (!tiles.speaks_for_square || !tiles.start_here) return;
  FPMIX_EACH(t, kQuarters) if (t < tiles.count) tiles.output.q.scale[tiles.index + t] = scales[t];
  if (tiles.output.q.blas_scale) store_blas_scales(tiles, scales);
}

template <int kFormat, int kOn>
FPMIX_DEVICE void encode(const Job& job, const Corner& corner, const Patch& x, const PerLine (&inverses)[kQuarters]) {
  const fpmix_qtensor& q = job.outputs[kOn].q;
  const int tile = q.tile_columns == kQuarter ? part_on(kOn) / kQuarterParts : 0;
  uint32_t inverse[kPart];
  load_aligned(inverses[tile].of_line + band_on(kOn) * kPart, inverse);
  PatchCodes codes;
  FPMIX_EACH(i, kPart) FPMIX_EACH(word, kPart / 4) {
    float four[4];
    FPMIX_EACH(j, 4) four[j] = value_at<kOn>(x, i, 4 * word + j);
    codes[i][word] = pack_fp8<kFormat>(four, reinterpret<float>(inverse[i]));
  }
  if constexpr (kOn == kTransposed) swap_across_diagonal(codes);
  store_patch(q.data, Lines(q, on_side(kOn, corner), job.folded), codes);
}

template <int kFormat>
__global__ void __launch_bounds__(kThreads, 2) encode_kernel(const __grid_constant__ Job job) {
  __shared__ Magnitudes magnitudes;
  __shared__ PerLine inverses[2][kQuarters];
  const Source straight = job.outputs[kStraight].source, transposed = job.outputs[kTransposed].source;
  const Corner corner = corner_of(job, blockIdx.x);
  Patch x;
  load_patch(job.x, job.type, Lines(job.shape, corner, job.folded), x);
  measure(job, straight == kMeasured, transposed == kMeasured, x, magnitudes);

  const Tiles tiles(job, corner);
  const bool tends = tiles.output.source != kUnwanted;
  float scales[kQuarters] = {};
  if (tends) {
    find_scales(tiles, magnitudes, scales);
    FPMIX_EACH(t, kQuarters) inverses[tended_side()][t].of_line[tended_line()] = bits_of(inverse_of_power(scales[t]));
  }
  // The scales are stored only after this, because they may replace the known ones that other threads read.
  __syncthreads();
  if (tends) store_scales(tiles, scales);

  if (straight != kUnwanted) encode<kFormat, kStraight>(job, corner, x, inverses[kStraight]);
  if (transposed != kUnwanted) encode<kFormat, kTransposed>(job, corner, x, inverses[kTransposed]);
}

// A tensor with no values has no squares, but may still have scales.
__global__ void __launch_bounds__(kThreads) empty_scales_kernel(float* scales, const float* given, int64_t count) {
  const int64_t i = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  if (i < count) scales[i] = given ? checked_scale(given[i]) : 1.0f;
}

// Chooses the squares, and returns how many there are.
int64_t cover(Job& job, const fpmix_qtensor* q, const fpmix_qtensor* transposed) {
  // A transpose and cuBLASLt's layout both depend on the shape as it is given.
  const bool any_shape = !transposed && !q->blas_scale;
  fpmix_qtensor& shape = job.shape;
  shape = any_shape ? flattened(*q) : q ? *q : *transposed;
  if (!q) std::swap(shape.rows, shape.columns);

  int64_t down = divide_up(shape.rows, kSide), across = divide_up(shape.columns, kSide);
  const int64_t folds = divide_up(shape.columns, kSide * kSide);
  job.folded = any_shape && shape.tile_rows <= 1 && shape.rows * folds < down * across;
  if (job.folded) down = shape.rows, across = folds;
  const int64_t squares = shape.batch * down * across;
  // The launch refuses more squares than these can hold.
  job.squares = unsigned(squares), job.down = unsigned(down), job.across = unsigned(across);
  return squares;
}

Output output_for(const Job& job, const fpmix_qtensor& q, const float* given) {
  const bool tiles_span_squares = q.tile_rows ? !q.tile_columns && q.columns > (job.folded ? kSide * kSide : kSide) : job.squares > 1;
  Output output = {};
  output.q = q;
  output.blas = blas_layout(q);
  output.known = given ? given : q.scale;
  output.source = given ? kGiven : tiles_span_squares ? kGathered : kMeasured;
  output.gathers = output.source == kGathered;
  output.one_scale = q.tile_rows != 1 || (job.folded && !q.tile_columns);
  return output;
}

}  // namespace
}  // namespace fpmix

using namespace fpmix;

fpmix_error fpmix_quantize(const void* x, int64_t type, const float* given, const fpmix_qtensor* q,
                           const fpmix_qtensor* transposed, const fpmix_context* context) {
  if (fpmix_error error = check_quantize(x, type, given, q, transposed)) return error;
  Queue queue(context);
  Job job = {};
  job.x = x, job.type = type;
  const int64_t squares = cover(job, q, transposed);
  if (squares == 0) {
    for (const fpmix_qtensor* empty : {q, transposed}) {
      const int64_t count = empty ? scale_count(*empty) : 0;
      if (count) queue.launch(empty_scales_kernel, divide_up(count, kThreads), empty->scale, given, count);
    }
    return queue.error();
  }

  auto& [first, second] = job.outputs;
  if (q) first = output_for(job, job.shape, given);
  if (transposed) second = output_for(job, *transposed, nullptr);
  // A tensor and its transpose have the same one scale.
  if (q && transposed && !q->tile_rows && !transposed->tile_rows) second.gathers = false, second.known = q->scale;

  for (const Output& output : job.outputs) {
    if (output.gathers) queue.clear(output.q.scale, scale_count(output.q) * sizeof(float));
  }
  if (first.gathers || second.gathers) queue.launch(gather_kernel, squares, job);
  queue.launch(job.shape.format == FPMIX_E4M3 ? encode_kernel<FPMIX_E4M3> : encode_kernel<FPMIX_E5M2>, squares, job);
  return queue.error();
}
