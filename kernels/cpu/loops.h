// The inner loops, of which there is one table per instruction set.
#pragma once

#include <stdint.h>

#include "fpmix/abi.h"

namespace fpmix {

struct Loops {
  // Unscales elements [begin, end) of a float32 or half item; returns the results' sum of squares.
  double (*unscale)(const fpmix_unscale_item& item, int64_t begin, int64_t end, float inverse,
                    float add_inverse);
};

extern const Loops generic_loops, avx2_loops, avx512_loops;

const Loops& active_loops();

}  // namespace fpmix
