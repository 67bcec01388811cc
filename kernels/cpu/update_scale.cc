#include "float_mode.h"
#include "fpmix/scaling.h"

fpmix_error fpmix_update_scale(float* scale, int32_t* counters, const uint8_t* found_inf,
                               const fpmix_scale_rule* rule, const fpmix_context*) {
  if (!scale || !counters || !found_inf || !rule) return "update_scale: null argument";
  const fpmix::FloatMode mode;
  fpmix::update_scale(*scale, counters, *found_inf != 0, *rule);
  return nullptr;
}
