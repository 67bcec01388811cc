// The FP8 product of cuBLASLt, which is opened at run time. Its headers are not needed to build.
#pragma once

#include "fpmix/abi.h"

namespace fpmix::blas {

// cuBLASLt's own numbers. `make gpu-static` checks them against its headers.
enum Attribute { kTransposeA = 3, kTransposeB = 4, kScaleA = 17, kScaleB = 18, kFastAccumulation = 25, kModeA = 31, kModeB = 32 };
enum Preference { kMostWorkspace = 1, kReductions = 3, kAlignmentA = 5, kAlignmentD = 8 };
enum Reduction { kNoSplit = 0, kSplitInFloat32 = 2 };
enum Type { kF32 = 0, kF16 = 2, kBF16 = 14, kE4M3 = 28, kE5M2 = 29, kComputeF32 = 68 };
enum Mode { kScalar = 0, kEvery32 = 2, kEveryRow = 3, kEvery128 = 4, kEverySquare = 5 };
enum Status { kWrongArchitecture = 8, kNotSupported = 15 };

struct Heuristic {
  uint64_t algorithm[8];
  uint64_t workspace_bytes;
  int32_t status;
  float waves;
  int32_t reserved[4];
};

constexpr int64_t kWorkspace = 32 << 20, kWorkspaceAlignment = 256, kAlignment = 16;

// A row-major matrix of `rows` by K, padded to kAlignment, with scales laid out for its mode.
struct Operand {
  const void *data, *scale;
  int64_t format, rows;
  Mode mode;
};

// out = a * transpose(b). Every array is aligned to kAlignment, and the workspace to kWorkspaceAlignment.
struct Product {
  Operand a, b;
  int64_t k;
  void* out;
  int64_t type;
  bool fast_accumulation;
  void* workspace;
};

// With neither, cuBLASLt has such scales and types on this device, but no algorithm for this shape.
struct Outcome {
  bool queued;
  fpmix_error error;
};

// Queues the product on the current device.
Outcome multiply(const Product& product, const fpmix_context& context);

// Whether `multiply` has already found that this shape has no algorithm.
bool is_known_to_lack(const Product& product, const fpmix_context& context);

}  // namespace fpmix::blas
