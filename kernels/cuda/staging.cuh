// Brings arrays into the shapes and layouts that cuBLASLt wants, and back, in one launch.
//
// A 2-D cudaMemcpy would not do: XLA updates the graphs that it records, and CUDA refuses that for such a copy.
#pragma once

#include "blas.h"
#include "launch.cuh"

namespace fpmix {

// Copies a matrix of bytes into one of another shape: cropped, or padded with zeros. Both are aligned to 16 bytes.
struct Resize {
  const void* from;
  int64_t from_rows, from_columns;
  void* to;
  int64_t to_rows, to_columns;
};

// Writes the scales of `q` as `mode` reads them, for `rows` rows with padding. Coarser scales are repeated.
struct ScaleLayout {
  fpmix_qtensor q;
  blas::Mode mode;
  int64_t rows;
  void* to;
};

int64_t scale_bytes(const ScaleLayout& job);

// A job with no `to` is left out.
struct Staging {
  Resize matrices[2];
  ScaleLayout scales[2];
};

void stage(Queue& queue, const Staging& jobs);

}  // namespace fpmix
