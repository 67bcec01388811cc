// Unscale, with the norm of its results.
#include "access.cuh"
#include "fpmix/scaling.h"
#include "norm.cuh"

namespace fpmix {
namespace {

// A thread unscales kRuns runs of a chunk, which lie kStep apart.
constexpr int kRun = 8, kRuns = 2, kStep = kThreads * kRun, kChunk = kRuns * kStep;
using Runs = float[kRuns][kRun];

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
