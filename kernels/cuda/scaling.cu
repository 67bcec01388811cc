// Unscale, the norm of FP8 tensors, and the scale's update.
//
// The grid is fixed, and each block adds to a sum of its own, so the norm is the same on every run.
#include "access.cuh"
#include "fpmix/scaling.h"
#include "launch.cuh"

namespace fpmix {
namespace {

constexpr int kBlocks = 1024, kRun = 8, kChunk = kThreads * kRun;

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

  __device__ void add(const float (&x)[kRun], int count) {
    double run = 0;
    FPMIX_EACH(i, kRun) if (i < count) run += double(x[i]) * x[i];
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

__global__ void __launch_bounds__(kThreads)
    unscale_kernel(const __grid_constant__ Table<fpmix_unscale_item> table, const float* scale, const float* add_scale,
                   Totals* totals) {
  const float inverse = inverse_scale(*scale), add_inverse = inverse_scale(*add_scale);
  Sum sum;
  for (int64_t next = blockIdx.x; next < table.chunks(); next += kBlocks) {
    int64_t chunk = next;
    const fpmix_unscale_item& item = table.find(chunk);
    const int64_t at = chunk * kChunk + threadIdx.x * kRun;
    const int count = within(item.size - at, kRun);
    if (item.grad_type == FPMIX_F64) {
      unscale_float64(item, at, inverse, add_inverse, sum);
      continue;
    }
    float x[kRun];
    load_floats(item.grad, item.grad_type, at, count, x);
    if (item.add_type) {
      float add_to[kRun];
      load_floats(item.add_to, item.add_type, at, count, add_to);
      FPMIX_EACH(i, kRun) x[i] = unscaled_sum(x[i], inverse, add_to[i], add_inverse);
    } else {
      FPMIX_EACH(i, kRun) x[i] = unscaled(x[i], inverse);
    }
    if (item.out_type) store_floats(item.out, item.out_type, at, count, x);
    if (item.out_type == FPMIX_BF16) {
      FPMIX_EACH(i, kRun) x[i] = decode_bf16<float>(encode_bf16(x[i]));
    }
    sum.add(x, count);
  }
  sum.commit(totals);
}

__global__ void __launch_bounds__(kThreads)
    measure_fp8_kernel(const __grid_constant__ Table<fpmix_qtensor> table, const float* scale, Totals* totals) {
  const float inverse = inverse_scale(*scale);
  Sum sum;
  for (int64_t next = blockIdx.x; next < table.chunks(); next += kBlocks) {
    int64_t chunk = next, at;
    const fpmix_qtensor& q = table.find(chunk);
    if (const int64_t run = chunk * kThreads + threadIdx.x; run < run_count(q)) {
      float x[kRun];
      const int count = load_run(q, run, at, x);
      FPMIX_EACH(i, kRun) x[i] = unscaled(x[i], inverse);
      sum.add(x, count);
    }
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

// Calls launch(queue, blocks, table, totals) for the items, and then works out the flag and the norm.
template <class Item, class Chunks, class Launch>
fpmix_error measured(const Item* items, int64_t count, uint8_t* found_inf, float* norm, const fpmix_context* context,
                     Chunks chunks_of, Launch launch) {
  if (!has_workspace(context, FPMIX_NORM_WORKSPACE)) return "the workspace is too small, or not aligned";
  Totals* totals = static_cast<Totals*>(context->workspace);
  Queue queue(context);
  queue.clear(totals, sizeof(Totals));
  in_tables(items, count, chunks_of, [&](const Table<Item>& table) {
    launch(queue, smaller<int64_t>(table.chunks(), kBlocks), table, totals);
  });
  queue.launch(finish_kernel, 1, totals, found_inf, norm);
  return queue.error();
}

}  // namespace
}  // namespace fpmix

using namespace fpmix;

fpmix_error fpmix_unscale(const fpmix_unscale_item* items, int64_t count, const float* scale, const float* add_scale,
                          uint8_t* found_inf, float* norm, const fpmix_context* context) {
  if (fpmix_error error = check_items(items, count, scale && add_scale && found_inf && norm)) return error;
  return measured(
      items, count, found_inf, norm, context, [](const fpmix_unscale_item& item) { return divide_up(item.size, kChunk); },
      [&](Queue& queue, int64_t blocks, const Table<fpmix_unscale_item>& table, Totals* totals) {
        queue.launch(unscale_kernel, blocks, table, scale, add_scale, totals);
      });
}

fpmix_error fpmix_measure_fp8(const fpmix_qtensor* tensors, int64_t count, const float* scale, uint8_t* found_inf,
                              float* norm, const fpmix_context* context) {
  if (fpmix_error error = check_items(tensors, count, scale && found_inf && norm)) return error;
  return measured(
      tensors, count, found_inf, norm, context, [](const fpmix_qtensor& q) { return divide_up(run_count(q), kThreads); },
      [&](Queue& queue, int64_t blocks, const Table<fpmix_qtensor>& table, Totals* totals) {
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
