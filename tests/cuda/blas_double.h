// What a test can learn from the stand-in for cuBLASLt, and ask of it.
#pragma once

#include <cstdint>

// Each is a way in which the real library may differ from shape to shape, or fail.
enum class Quirk {
  kNone,
  kFirstSuggestionIsInvalid,
  kRefusesFirstSuggestion,
  kSuggestsOnlySplitsThatItRefuses,
  kLacksFastAccumulation,
  kLacksRowwiseUpTo256Rows,
  kLacksSmallShapes,
  kLacksEverything,
  kFailsToSuggest,
  kFailsToLaunch,
};

struct BlasDouble {
  Quirk quirk;
  int queries, products;
  // Of the last product. The library's A is the caller's second operand.
  const void *a, *b, *a_scale, *b_scale, *out;
  bool fast_accumulation, split;
};

// Each thread has its own.
extern "C" BlasDouble* blas_double();
