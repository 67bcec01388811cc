// Quantise and dequantise.
//
// A block holds a square of the input in registers, and makes both outputs of it. Tiles that reach
// beyond a square need a first pass, which gathers their magnitudes in the scale arrays themselves.
#include "access.cuh"
#include "launch.cuh"

namespace fpmix {
namespace {

// Each thread has kRows by kColumns values of a square of kSide.
constexpr int kSide = 128, kRows = 4, kColumns = 16, kAcross = kSide / kColumns;
static_assert(kSide * kSide == kThreads * kRows * kColumns, "the threads must cover a square");
using Values = float[kRows][kColumns];

// One of the two outputs, with its tiles as they lie on the input.
struct Output {
  fpmix_qtensor q;
  int tile_rows, tile_columns;
  bool wanted, spans, known;  // `known`: its scales are there before the codes are made
};

struct Job {
  const void* x;
  int64_t type, rows, columns;
  Output outputs[2];  // straight, transposed
};

struct Square {
  __device__ explicit Square(const Job& job) {
    const unsigned across = divide_up(job.columns, kSide), down = divide_up(job.rows, kSide);
    column = int64_t(blockIdx.x % across) * kSide, row = int64_t(blockIdx.x / across % down) * kSide;
    matrix = blockIdx.x / across / down;
  }
  int64_t matrix, row, column;
};

// An entry of the table of a square's tiles. The gaps keep neighbouring threads in different banks.
constexpr int kEntries = 4 * (kSide + kAcross);
FPMIX_DEVICE int entry_of(const Output& output, int tile_row, int tile_column) {
  const int across = output.tile_columns == 1 ? kSide + kAcross : output.tile_columns == 32 ? 4 : 1;
  return tile_row * across + tile_column + tile_column / kColumns;
}

FPMIX_DEVICE int own_row() { return threadIdx.x / kAcross * kRows; }
FPMIX_DEVICE int own_column() { return threadIdx.x % kAcross * kColumns; }

FPMIX_DEVICE int entry_at(const Output& output, int r, int c) {
  return entry_of(output, tile_index(own_row() + r, output.tile_rows), tile_index(own_column() + c, output.tile_columns));
}

// Leaves each tile's largest magnitude in `table`.
FPMIX_DEVICE void measure(const Output& output, const Values& x, uint32_t* table) {
  for (int entry = threadIdx.x; entry < kEntries; entry += kThreads) table[entry] = 0;
  __syncthreads();
  uint32_t amax = 0;
  if (output.tile_columns == 1) {
    FPMIX_EACH(c, kColumns) {
      amax = 0;
      FPMIX_EACH(r, kRows) amax = larger(amax, magnitude_bits(x[r][c]));
      atomicMax(table + entry_at(output, 0, c), amax);
    }
  } else {
    FPMIX_EACH(r, kRows) {
      FPMIX_EACH(c, kColumns) amax = larger(amax, magnitude_bits(x[r][c]));
      if (output.tile_rows == 1 || r == kRows - 1) atomicMax(table + entry_at(output, r, 0), amax), amax = 0;
    }
  }
  __syncthreads();
}

// Shares the square's tiles among the threads: body(entry in the table, scale).
template <class Body>
FPMIX_DEVICE void for_tiles(const Job& job, int side, const Square& square, Body body) {
  const Output& output = job.outputs[side];
  const int down = tile_count(within(job.rows - square.row, kSide), output.tile_rows);
  const int across = tile_count(within(job.columns - square.column, kSide), output.tile_columns);
  const int64_t row = side ? square.column : square.row, column = side ? square.row : square.column;
  float* first = scales_of_row(output.q, square.matrix, row) + tile_index(column, output.q.tile_columns);
  const int64_t stride = tile_index(output.q.columns - 1, output.q.tile_columns) + 1;
  for (int tile = threadIdx.x; tile < down * across; tile += kThreads) {
    const int i = tile / across, j = tile % across;
    body(entry_of(output, i, j), first + (side ? j * stride + i : i * stride + j));
  }
}

FPMIX_DEVICE void load_square(const Job& job, const Square& square, Values& x) {
  FPMIX_EACH(r, kRows) {
    const int64_t row = square.row + own_row() + r, column = square.column + own_column();
    const int count = row < job.rows ? within(job.columns - column, kColumns) : 0;
    load_floats(job.x, job.type, (square.matrix * job.rows + row) * job.columns + column, count, x[r]);
  }
}

__global__ void __launch_bounds__(kThreads) gather_kernel(const __grid_constant__ Job job) {
  __shared__ uint32_t tables[2][kEntries];
  const Square square(job);
  Values x;
  load_square(job, square, x);
  FPMIX_EACH(side, 2) {
    if (!job.outputs[side].spans) continue;
    const uint32_t* table = tables[side];
    measure(job.outputs[side], x, tables[side]);
    for_tiles(job, side, square, [=](int entry, float* scale) { atomicMax(reinterpret_cast<uint32_t*>(scale), table[entry]); });
  }
}

// Turns gathered magnitudes into scales, or else copies the given ones.
__global__ void __launch_bounds__(kThreads) scales_kernel(float* scales, const float* given, int64_t count, int64_t format) {
  if (const int64_t i = int64_t(blockIdx.x) * kThreads + threadIdx.x; i < count) {
    scales[i] = given ? checked_scale(given[i]) : scale_for(reinterpret_cast<const uint32_t*>(scales)[i], format);
  }
}

// Leaves the bits of each tile's reciprocal scale in `table`.
FPMIX_DEVICE void find_inverses(const Job& job, int side, const Square& square, const Values& x, uint32_t* table) {
  const Output& output = job.outputs[side];
  const bool known = output.known;
  const int64_t format = output.q.format;
  if (!known) measure(output, x, table);
  for_tiles(job, side, square, [=](int entry, float* scale) {
    const float value = known ? *scale : scale_for(table[entry], format);
    if (!known) *scale = value;
    table[entry] = bits_of(1.0f / value);
  });
  __syncthreads();
}

template <int kFormat>
__global__ void __launch_bounds__(kThreads) encode_kernel(const __grid_constant__ Job job) {
  __shared__ uint32_t tables[2][kEntries], turned[kSide][kSide / kRows + 1];
  const Square square(job);
  Values x;
  load_square(job, square, x);
  uint32_t codes[kColumns];

  if (const Output& output = job.outputs[0]; output.wanted) {
    find_inverses(job, 0, square, x, tables[0]);
    FPMIX_EACH(r, kRows) {
      const int64_t row = square.row + own_row() + r, column = square.column + own_column();
      if (row >= job.rows || column >= job.columns) continue;
      const float inverse = reinterpret<float>(tables[0][entry_at(output, r, 0)]);
      FPMIX_EACH(c, kColumns) codes[c] = encode_fp8<kFormat>(x[r][c], inverse);
      store_codes<uint8_t>(output.q.data, (square.matrix * job.rows + row) * job.columns + column, within(job.columns - column, kColumns), codes);
    }
  }
  if (const Output& output = job.outputs[1]; output.wanted) {
    find_inverses(job, 1, square, x, tables[1]);
    // A thread's rows of one column make one word of the transpose. Each group of columns is
    // rotated, again for the banks.
    FPMIX_EACH(c, kColumns) {
      if (square.row + own_row() >= job.rows || square.column + own_column() + c >= job.columns) continue;
      const float inverse = reinterpret<float>(tables[1][entry_at(output, 0, c)]);
      uint32_t word = 0;
      FPMIX_EACH(r, kRows) word |= encode_fp8<kFormat>(x[r][c], inverse) << (8 * r);
      turned[own_column() + c][(own_row() / kRows + own_column() / 4) % 32] = word;
    }
    __syncthreads();
    // Now each thread has kRows of the transpose's rows, and kColumns along them.
    FPMIX_EACH(r, kRows) {
      const int line = own_row() + r;
      const int count = square.column + line < job.columns ? within(job.rows - square.row - own_column(), kColumns) : 0;
      FPMIX_EACH(w, kColumns / 4) {
        const uint32_t word = 4 * w < count ? turned[line][(own_column() / 4 + w + line / kColumns * 4) % 32] : 0;
        FPMIX_EACH(i, 4) codes[4 * w + i] = word >> (8 * i) & 0xff;
      }
      const int64_t at = (square.matrix * job.columns + square.column + line) * job.rows + square.row + own_column();
      store_codes<uint8_t>(output.q.data, at, count, codes);
    }
  }
}

__global__ void __launch_bounds__(kThreads) dequantize_kernel(const __grid_constant__ fpmix_qtensor q, void* out, int64_t type) {
  if (int64_t at, run = int64_t(blockIdx.x) * kThreads + threadIdx.x; run < run_count(q)) {
    float x[8];
    const int count = load_run(q, run, at, x);
    store_floats(out, type, at, count, x);
  }
}

// The same tensor, in a shape that fills its squares better.
fpmix_qtensor reshaped(fpmix_qtensor q) {
  if (q.tile_rows <= 1) q.rows *= q.batch, q.batch = 1;
  if (q.tile_rows == 0 && q.rows * q.columns % kSide == 0) q.rows = q.rows * q.columns / kSide, q.columns = kSide;
  return q;
}

}  // namespace
}  // namespace fpmix

using namespace fpmix;

fpmix_error fpmix_quantize(const void* x, int64_t type, const float* given, const fpmix_qtensor* q,
                           const fpmix_qtensor* transposed, const fpmix_context* context) {
  if (fpmix_error error = check_quantize(x, type, given, q, transposed)) return error;
  Job job = {x, type, 0, 0, {}};
  if (q) job.outputs[0] = {transposed ? *q : reshaped(*q), int(q->tile_rows), int(q->tile_columns), true, false, false};
  if (transposed) job.outputs[1] = {*transposed, int(transposed->tile_columns), int(transposed->tile_rows), true, false, false};
  const fpmix_qtensor& any = job.outputs[q ? 0 : 1].q;
  job.rows = q ? any.rows : any.columns, job.columns = q ? any.columns : any.rows;
  const int64_t squares = any.batch * divide_up(job.rows, kSide) * divide_up(job.columns, kSide);

  Queue queue(context);
  for (Output& output : job.outputs) {
    const bool beyond = (!output.tile_rows && job.rows > kSide) || (!output.tile_columns && job.columns > kSide) ||
                        (!output.q.tile_rows && any.batch > 1) || squares == 0;
    output.spans = output.wanted && beyond && !given;
    output.known = output.spans || given;
    if (output.spans) queue.clear(output.q.scale, scale_count(output.q) * sizeof(float));
  }
  if (job.outputs[0].spans || job.outputs[1].spans) queue.launch(gather_kernel, squares, job);
  for (const Output& output : job.outputs) {
    const int64_t count = output.wanted && output.known ? scale_count(output.q) : 0;
    queue.launch(scales_kernel, divide_up(count, kThreads), output.q.scale, given, count, output.q.format);
  }
  queue.launch(any.format == FPMIX_E4M3 ? encode_kernel<FPMIX_E4M3> : encode_kernel<FPMIX_E5M2>, squares, job);
  return queue.error();
}

fpmix_error fpmix_dequantize(const fpmix_qtensor* q, void* out, int64_t type, const fpmix_context* context) {
  if (fpmix_error error = check_dequantize(q, out, type)) return error;
  Queue queue(context);
  queue.launch(dequantize_kernel, divide_up(run_count(*q), kThreads), *q, out, type);
  return queue.error();
}
