// The loss scale's update.
#include "fpmix/scaling.h"
#include "launch.cuh"

namespace fpmix {
namespace {

__global__ void update_scale_kernel(float* scale, int32_t* counters, const uint8_t* found_inf, fpmix_scale_rule rule) {
  if (threadIdx.x == 0) update_scale(*scale, counters, *found_inf != 0, rule);
}

}  // namespace
}  // namespace fpmix

using namespace fpmix;

fpmix_error fpmix_update_scale(float* scale, int32_t* counters, const uint8_t* found_inf, const fpmix_scale_rule* rule,
                               const fpmix_context* context) {
  if (!scale || !counters || !found_inf || !rule) return "null argument";
  Queue queue(context);
  queue.launch(update_scale_kernel, 1, scale, counters, found_inf, *rule);
  return queue.error();
}
