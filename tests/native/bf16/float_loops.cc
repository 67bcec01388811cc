// Stands in for loops.cc, with only AVX-512's product, which compiles in much less time than every loop.
#include "loops/gemm.h"

namespace fpmix {

const Loops avx512_loops = {nullptr, nullptr, nullptr, nullptr, nullptr, multiply_block<AsFloats>, nullptr};
const Loops generic_loops = {}, avx2_loops = {};

}  // namespace fpmix
