// One instruction set's table of loops. The build names it FPMIX_LOOPS.
#include "../loops.h"

#include "unscale.h"

namespace fpmix {

const Loops FPMIX_LOOPS = {unscale_chunk};

}  // namespace fpmix
