// Included ahead of every source, so that an AVX2 processor runs the AVX-512 code that ships.
#pragma once

#include <immintrin.h>
#include <stdint.h>

namespace emulation {

typedef float Floats __attribute__((vector_size(64)));
typedef uint32_t Words __attribute__((vector_size(64)));

bool has(const char* feature);
bool made_by(const char* vendor);
Floats cvtph_ps(__m256i halves);
Floats fmadd_ps(Floats a, Floats b, Floats sum);
Floats dpbf16_ps(Floats sum, Words a, Words b);

// How often this thread has called dpbf16_ps.
extern thread_local int64_t pair_products;

}  // namespace emulation

#define __AVX512F__ 1
#define __builtin_cpu_supports emulation::has
#define __builtin_cpu_is emulation::made_by
#define __m512bh emulation::Words
#define _mm512_cvtph_ps emulation::cvtph_ps
#define _mm512_fmadd_ps emulation::fmadd_ps
#define _mm512_dpbf16_ps emulation::dpbf16_ps

// For a result in 16 bits.
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(x, rounding) __m256i(narrow(encode_f16(x)))
#define _mm512_cvtepu16_epi32(x) __builtin_convertvector(Shorts(x), Words)
