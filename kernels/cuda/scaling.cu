// Unscale, the norm of FP8 tensors, and the scale's update.
//
// The grid is fixed, and each block adds to a sum of its own, so the norm is the same on every run.
#include "fpmix/scaling.h"
#include "read_fp8.cuh"

namespace fpmix {
namespace {

constexpr int kBlocks = 1024;

// A thread unscales kRuns runs of a chunk, which lie kStep apart.
constexpr int kRun = 8, kRuns = 2, kStep = kThreads * kRun, kChunk = kRuns * kStep;
using Runs = float[kRuns][kRun];

constexpr int kFp8Run = 16;
using Reading = Fp8Reading<kFp8Run>;

struct Totals {
  double squares[kBlocks];
  uint32_t found_inf;
};
static_assert(sizeof(Totals) <= FPMIX_NORM_WORKSPACE, "the workspace is too small");

// The result is valid in thread 0.
__device__ double block_sum(double x) {
  __shared__ double of_warp[kThreads / 32];
  for (int distance = 16; distance; distance /= 2) x += __shfl_xor_sync(~0u, x, distance);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = x;
  __syncthreads();
  for (int warp = 1; warp < kThreads / 32 && threadIdx.x == 0; ++warp) x += of_warp[warp];
  return x;
}

struct Sum {
  __device__ void add(double x) { squares += x * x, finite = finite && x - x == 0; }

  template <int kCount>
  __device__ void add(const float (&x)[kCount]) {
    double run = 0;
    // A float32's square is exact in a double, so fusing rounds as the two operations would.
    FPMIX_EACH(i, kCount) run = fma(double(x[i]), double(x[i]), run);
    // No sum of finite float32 squares overflows a double, so the sum is also the check.
    squares += run, finite = finite && run - run == 0;
  }

  __device__ void commit(Totals* totals) const {
    if (!finite) atomicMax(&totals->found_inf, 1u);
    const double total = block_sum(squares);
    if (threadIdx.x == 0) totals->squares[blockIdx.x] += total;
  }

  double squares = 0;
  bool finite = true;
};

__device__ void unscale_float64(const fpmix_unscale_item& item, int64_t at, double inverse, double add_inverse, Sum& sum) {
  for (int64_t i = at; i < at + kRun && i < item.size; ++i) {
    const double grad = static_cast<const double*>(item.grad)[i];
    const double value = item.add_type ? unscaled_sum(grad, inverse, static_cast<const double*>(item.add_to)[i], add_inverse)
                                       : unscaled(grad, inverse);
    if (item.out_type) static_cast<double*>(item.out)[i] = value;
    sum.add(value);
  }
}

// Values beyond the array's end are zero.
FPMIX_DEVICE void load_runs(const void* array, int64_t type, int64_t at, const int (&counts)[kRuns], Runs& x) {
  if (type == FPMIX_F32) {
    uint32_t words[kRuns][kRun];
    FPMIX_EACH(run, kRuns) load_words<uint32_t>(array, at + run * kStep, counts[run], words[run]);
    FPMIX_EACH(run, kRuns) unpack_floats<FPMIX_F32>(words[run], x[run]);
    return;
  }
  uint32_t words[kRuns][kRun / 2];
  FPMIX_EACH(run, kRuns) load_words<uint16_t>(array, at + run * kStep, counts[run], words[run]);
  if (type == FPMIX_BF16) {
    FPMIX_EACH(run, kRuns) unpack_floats<FPMIX_BF16>(words[run], x[run]);
  } else {
    FPMIX_EACH(run, kRuns) unpack_floats<FPMIX_F16>(words[run], x[run]);
  }
}

// Leaves the values as they were stored, because the norm is of those.
FPMIX_DEVICE void store_run(const fpmix_unscale_item& item, int64_t at, int count, float (&x)[kRun]) {
  if (item.out_type == FPMIX_F32) {
    store_floats(item.out, FPMIX_F32, at, count, x);
  } else if (item.out_type == FPMIX_BF16) {
    uint32_t words[kRun / 2];
    pack_floats<FPMIX_BF16>(x, words);
    store_words<uint16_t>(item.out, at, count, words);
    unpack_floats<FPMIX_BF16>(words, x);
  }
}

__global__ void __launch_bounds__(kThreads, 4)
    unscale_kernel(const __grid_constant__ Table<fpmix_unscale_item> table, const float* scale, const float* add_scale,
                   Totals* totals) {
  const float inverse = inverse_scale(*scale), add_inverse = inverse_scale(*add_scale);
  Sum sum;
  for (int64_t next = blockIdx.x; next < table.chunks(); next += kBlocks) {
    int64_t chunk = next;
    const fpmix_unscale_item& item = table.find(chunk);
    const int64_t at = chunk * kChunk + threadIdx.x * kRun;
    if (item.grad_type == FPMIX_F64) {
      for (int run = 0; run < kRuns; ++run) unscale_float64(item, at + run * kStep, inverse, add_inverse, sum);
      continue;
    }
    int counts[kRuns];
    FPMIX_EACH(run, kRuns) counts[run] = within(item.size - at - run * kStep, kRun);
    Runs x;
    load_runs(item.grad, item.grad_type, at, counts, x);
    if (item.add_type) {
      Runs add_to;
      load_runs(item.add_to, item.add_type, at, counts, add_to);
      FPMIX_EACH(run, kRuns) FPMIX_EACH(i, kRun) x[run][i] = unscaled_sum(x[run][i], inverse, add_to[run][i], add_inverse);
    } else {
      FPMIX_EACH(run, kRuns) FPMIX_EACH(i, kRun) x[run][i] = unscaled(x[run][i], inverse);
    }
    FPMIX_EACH(run, kRuns) {
      store_run(item, at + run * kStep, counts[run], x[run]);
      // The zeros beyond the end add nothing, unless an unusable scale has made the real values NaN as well.
      sum.add(x[run]);
    }
  }
  sum.commit(totals);
}

__global__ void __launch_bounds__(kThreads, 3)
    measure_fp8_kernel(const __grid_constant__ Table<Reading> table, const float* scale, Totals* totals) {
  const float inverse = inverse_scale(*scale);
  Sum sum;
  const auto add_run = [&](int64_t, float(&x)[kFp8Run]) {
    FPMIX_EACH(i, kFp8Run) x[i] = unscaled(x[i], inverse);
    sum.add(x);
  };
  const auto add_one = [&](int64_t, float x) { sum.add(unscaled(x, inverse)); };
  for (int64_t next = blockIdx.x; next < table.chunks(); next += kBlocks) {
    int64_t chunk = next;
    const Reading& reading = table.find(chunk);
    read_chunk(reading, chunk, add_run, add_one);
  }
  sum.commit(totals);
}

__global__ void __launch_bounds__(kThreads) finish_kernel(const Totals* totals, uint8_t* found_inf, float* norm) {
  double squares = 0;
  for (int block = threadIdx.x; block < kBlocks; block += kThreads) squares += totals->squares[block];
  squares = block_sum(squares);
  if (threadIdx.x == 0) *found_inf = totals->found_inf, *norm = float(sqrt(squares));
}

__global__ void update_scale_kernel(float* scale, int32_t* counters, const uint8_t* found_inf, fpmix_scale_rule rule) {
  if (threadIdx.x == 0) update_scale(*scale, counters, *found_inf != 0, rule);
}

// Calls launch(queue, blocks, table, totals) for the Items made from `items`, and then works out the flag and the norm.
template <class Item, class Source, class Chunks, class Launch>
fpmix_error measured(const Source* items, int64_t count, uint8_t* found_inf, float* norm, const fpmix_context* context,
                     Chunks chunks_of, Launch launch) {
  if (!has_workspace(context, FPMIX_NORM_WORKSPACE)) return "the workspace is too small, or not aligned";
  Totals* totals = static_cast<Totals*>(context->workspace);
  Queue queue(context);
  queue.clear(totals, sizeof(Totals));
  for (int64_t first = 0; first < count; first += Table<Item>::kMost) {
    Item made[Table<Item>::kMost];
    const int64_t made_count = smaller<int64_t>(count - first, Table<Item>::kMost);
    for (int64_t i = 0; i < made_count; ++i) made[i] = Item(items[first + i]);
    in_tables(made, made_count, chunks_of, [&](const Table<Item>& table) {
      launch(queue, smaller<int64_t>(table.chunks(), kBlocks), table, totals);
    });
  }
  queue.launch(finish_kernel, 1, totals, found_inf, norm);
  return queue.error();
}

}  // namespace
}  // namespace fpmix

using namespace fpmix;

fpmix_error fpmix_unscale(const fpmix_unscale_item* items, int64_t count, const float* scale, const float* add_scale,
                          uint8_t* found_inf, float* norm, const fpmix_context* context) {
  if (fpmix_error error = check_items(items, count, scale && add_scale && found_inf && norm)) return error;
  return measured<fpmix_unscale_item>(
      items, count, found_inf, norm, context, [](const fpmix_unscale_item& item) { return divide_up(item.size, kChunk); },
      [&](Queue& queue, int64_t blocks, const Table<fpmix_unscale_item>& table, Totals* totals) {
        queue.launch(unscale_kernel, blocks, table, scale, add_scale, totals);
      });
}

fpmix_error fpmix_measure_fp8(const fpmix_qtensor* tensors, int64_t count, const float* scale, uint8_t* found_inf,
                              float* norm, const fpmix_context* context) {
  if (fpmix_error error = check_items(tensors, count, scale && found_inf && norm)) return error;
  return measured<Reading>(
      tensors, count, found_inf, norm, context, [](const Reading& reading) { return reading.chunks(); },
      [&](Queue& queue, int64_t blocks, const Table<Reading>& table, Totals* totals) {
        queue.launch(measure_fp8_kernel, blocks, table, scale, totals);
      });
}

fpmix_error fpmix_update_scale(float* scale, int32_t* counters, const uint8_t* found_inf, const fpmix_scale_rule* rule,
                               const fpmix_context* context) {
  if (!scale || !counters || !found_inf || !rule) return "null argument";
  Queue queue(context);
  queue.launch(update_scale_kernel, 1, scale, counters, found_inf, *rule);
  return queue.error();
}
