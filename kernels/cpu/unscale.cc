// Fused unscale: validates the items, cuts them into chunks and sums the chunks' squares.
#include <algorithm>
#include <cmath>
#include <new>
#include <vector>

#include "float_mode.h"
#include "fpmix/scaling.h"
#include "fpmix/checks.h"
#include "loops.h"
#include "parallel.h"

namespace fpmix {
namespace {

// Chunks are fixed and summed in order, so the norm does not depend on the thread count.
constexpr int64_t kChunk = 1 << 16;

struct Chunk {
  const fpmix_unscale_item* item;
  int64_t begin, end;
  double squares;
  bool finite;
};

// Here a finite value's square can overflow, so finiteness is tracked apart from the sum.
void unscale_float64(Chunk& chunk, double inverse, double add_inverse) {
  const fpmix_unscale_item& item = *chunk.item;
  const auto* grad = static_cast<const double*>(item.grad);
  const auto* add_to = static_cast<const double*>(item.add_to);
  for (int64_t i = chunk.begin; i < chunk.end; ++i) {
    const double value =
        item.add_type ? unscaled_sum(grad[i], inverse, add_to[i], add_inverse) : unscaled(grad[i], inverse);
    if (item.out_type) static_cast<double*>(item.out)[i] = value;
    chunk.squares += value * value;
    chunk.finite &= std::isfinite(value);
  }
}

void unscale(const fpmix_unscale_item* items, int64_t count, float inverse, float add_inverse,
             uint8_t& found_inf, float& norm, const fpmix_context* threads) {
  // A task is a run of chunks with at least one chunk's worth of elements: tiny tensors share one.
  std::vector<Chunk> chunks;
  std::vector<size_t> task_starts;
  int64_t filled = kChunk;
  for (const fpmix_unscale_item* item = items; item != items + count; ++item) {
    for (int64_t begin = 0; begin < item->size; begin += kChunk) {
      if (filled >= kChunk) {
        task_starts.push_back(chunks.size());
        filled = 0;
      }
      chunks.push_back({item, begin, std::min(begin + kChunk, item->size), 0.0, true});
      filled += chunks.back().end - begin;
    }
  }
  task_starts.push_back(chunks.size());

  const Loops& loops = active_loops();
  parallel_for(threads, task_starts.size() - 1, [&](int64_t task, int64_t) {
    for (size_t i = task_starts[task]; i < task_starts[task + 1]; ++i) {
      Chunk& chunk = chunks[i];
      if (chunk.item->grad_type == FPMIX_F64) {
        unscale_float64(chunk, inverse, add_inverse);
      } else {
        // No sum of finite float32 squares overflows a double, so the sum is also the check.
        chunk.squares = loops.unscale(*chunk.item, chunk.begin, chunk.end, inverse, add_inverse);
        chunk.finite = std::isfinite(chunk.squares);
      }
    }
  });

  double squares = 0;
  found_inf = false;
  for (const Chunk& chunk : chunks) {
    squares += chunk.squares;
    found_inf |= !chunk.finite;
  }
  norm = float(std::sqrt(squares));
}

}  // namespace
}  // namespace fpmix

fpmix_error fpmix_unscale(const fpmix_unscale_item* items, int64_t count, const float* scale,
                          const float* add_scale, uint8_t* found_inf, float* norm,
                          const fpmix_context* threads) try {
  using namespace fpmix;
  if (fpmix_error error = check_items(items, count, scale && add_scale && found_inf && norm)) return error;
  const FloatMode mode;
  unscale(items, count, inverse_scale(*scale), inverse_scale(*add_scale), *found_inf, *norm, threads);
  return nullptr;
} catch (const std::bad_alloc&) {
  return "unscale: out of memory";
}
