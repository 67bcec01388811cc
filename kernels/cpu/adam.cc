// Adam: validates the items, and shares all their blocks among the threads.
#include <algorithm>
#include <new>
#include <vector>

#include "fpmix/checks.h"
#include "loops.h"
#include "parallel.h"

fpmix_error fpmix_adam(const fpmix_adam_item* given, int64_t count, const float* scale, const float* factor,
                       const uint8_t* found_inf, const int32_t* seed, const fpmix_context* threads) try {
  using namespace fpmix;
  if (fpmix_error error = check_items(given, count, scale && factor && found_inf && seed)) return error;
  std::vector<fpmix_adam_item> items(given, given + count);
  std::vector<int64_t> starts{0};  // each item's first block, counted through all items
  for (fpmix_adam_item& item : items) starts.push_back(starts.back() + arrange_blocks(item));
  if (*found_inf) return nullptr;

  constexpr int64_t kTaskBlocks = 1024;
  const Loops& loops = active_loops();
  const int64_t tasks = divide_up(starts.back(), kTaskBlocks);
  // Backwards: the gradients that were measured last are still in cache.
  parallel_for(threads, tasks, [&](int64_t task, int64_t) {
    const int64_t begin = (tasks - 1 - task) * kTaskBlocks, end = std::min(begin + kTaskBlocks, starts.back());
    for (size_t i = std::upper_bound(starts.begin(), starts.end(), begin) - starts.begin() - 1; starts[i] < end; ++i) {
      const int64_t first = std::max(begin, starts[i]) - starts[i], last = std::min(end, starts[i + 1]) - starts[i];
      if (first < last) loops.adam(items[i], adam_step(items[i], *scale, *factor, *seed), first, last);
    }
  });
  return nullptr;
} catch (const std::bad_alloc&) {
  return "adam: out of memory";
}
