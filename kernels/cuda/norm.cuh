// The norm and the overflow flag of the values that kernels read.
//
// The grid is fixed, and each block adds to a sum of its own, so the norm is the same on every run.
#pragma once

#include "convert.cuh"
#include "launch.cuh"

namespace fpmix {

constexpr int kBlocks = 1024;

struct Totals {
  double squares[kBlocks];
  uint32_t found_inf;
};
static_assert(sizeof(Totals) <= FPMIX_NORM_WORKSPACE, "the workspace is too small");

// The result is valid in thread 0.
FPMIX_DEVICE double block_sum(double x) {
  __shared__ double of_warp[kThreads / 32];
  for (int distance = 16; distance; distance /= 2) x += __shfl_xor_sync(~0u, x, distance);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = x;
  __syncthreads();
  for (int warp = 1; warp < kThreads / 32 && threadIdx.x == 0; ++warp) x += of_warp[warp];
  return x;
}

struct Sum {
  __device__ void add(double x) { squares += x * x, finite = finite && x - x == 0; }

  // The values must come from float32 arithmetic, which leaves no subnormals.
  template <int kCount>
  __device__ void add(const float (&x)[kCount]) {
    double run = 0;
    // A float32's square is exact in a double, so fusing rounds as the two operations would.
    FPMIX_EACH(i, kCount) {
      const double wide = as_double(x[i]);
      run = fma(wide, wide, run);
    }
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

static __global__ void __launch_bounds__(kThreads) finish_kernel(const Totals* totals, uint8_t* found_inf, float* norm) {
  double squares = 0;
  for (int block = threadIdx.x; block < kBlocks; block += kThreads) squares += totals->squares[block];
  squares = block_sum(squares);
  if (threadIdx.x == 0) *found_inf = totals->found_inf, *norm = float(sqrt(squares));
}

// Calls launch(queue, blocks, table, totals) for the Items made from `items`, and then works out the flag and the norm.
template <class Item, class Source, class Chunks, class Launch>
fpmix_error measured(const Source* items, int64_t count, uint8_t* found_inf, float* norm, const fpmix_context* context,
                     Chunks chunks_of, Launch launch) {
  if (!has_workspace(context, FPMIX_NORM_WORKSPACE)) return "the workspace is too small, or not aligned";
  Totals* totals = static_cast<Totals*>(context->workspace);
  Queue queue(context);
  queue.clear(totals, sizeof(Totals));
  in_tables<Item>(items, count, chunks_of, [&](const Table<Item>& table) {
    launch(queue, smaller<int64_t>(table.chunks(), kBlocks), table, totals);
  });
  queue.launch(finish_kernel, 1, totals, found_inf, norm);
  return queue.error();
}

}  // namespace fpmix
