// Runs numbered tasks on the caller's threads.
#pragma once

#include <stdint.h>

#include <functional>

#include "fpmix/abi.h"

namespace fpmix {

// Calls task(index, worker) for each index below `tasks`, in the kernels' floating-point mode, and
// returns when all are done. `worker` is below worker_count(threads), and no two running tasks
// share one. Which worker gets which task varies, so no result may depend on it. `threads` may be
// null, for the calling thread alone. A task must not throw.
void parallel_for(const fpmix_context* threads, int64_t tasks,
                  const std::function<void(int64_t index, int64_t worker)>& task);

inline int64_t worker_count(const fpmix_context* threads) {
  return threads && threads->count > 1 ? threads->count : 1;
}

}  // namespace fpmix
