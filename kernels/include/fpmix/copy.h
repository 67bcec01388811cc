// A copy on whichever device the library is for. It is not exported.
#pragma once

#include "fpmix/abi.h"

namespace fpmix {

// The two arrays must not overlap.
fpmix_error copy(void* to, const void* from, int64_t bytes, const fpmix_context* context);

}  // namespace fpmix
