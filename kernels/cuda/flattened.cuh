// The shape in which a kernel has the least to do at the ends of rows.
#pragma once

#include "fpmix/abi.h"

namespace fpmix {

// The same codes and scales, as one matrix and as one row where the tiles allow it.
inline fpmix_qtensor flattened(fpmix_qtensor q) {
  if (q.tile_rows == 0 || q.rows % q.tile_rows == 0) {
    q.rows *= q.batch;
    q.batch = 1;
  }
  if (q.tile_rows == 0 || (q.tile_rows == 1 && q.tile_columns && q.columns % q.tile_columns == 0)) {
    q.columns *= q.rows;
    q.rows = 1;
  }
  return q;
}

}  // namespace fpmix
