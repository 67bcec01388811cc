// Correctly rounded square roots and quotients, for operands whose range the caller knows.
//
// Each is the sequence that nvcc itself emits for sqrtf and for `/`, less the test and the branch to its subroutine for
// extreme operands. Their last bit rests on the hardware's own approximations, exactly as nvcc's does, so do not rearrange
// them. tests/native/test_in_range.py compares their machine code with nvcc's.
//
// nvcc's multiply-adds keep subnormals, and these flush them. Within the ranges below, only a root's residual can be
// subnormal. It is then less than 2^-25 of x, and so too small to move the estimate by half of its last place.
#pragma once

#include "convert.cuh"

namespace fpmix {

// For a finite x from 2^-100. Infinity, NaN and zero give NaN.
FPMIX_DEVICE float root_in_range(float x) {
  const float inverse_root = rsqrtf(x);
  const float estimate = x * inverse_root;
  return fmaf(fmaf(-estimate, estimate, x), inverse_root * 0.5f, estimate);
}

// The denominator lies from 2^-100 to 2^100. The numerator is +0, or it is at least 2^-76 in size and the quotient lies from
// 2^-100 to 2^126. An infinite numerator gives NaN.
FPMIX_DEVICE float quotient_in_range(float numerator, float denominator) {
  const float rough = __fdividef(1.0f, denominator);
  const float inverse = fmaf(rough, fmaf(-denominator, rough, 1.0f), rough);
  const float estimate = fmaf(numerator, inverse, 0.0f);
  return fmaf(inverse, fmaf(-denominator, estimate, numerator), estimate);
}

}  // namespace fpmix
