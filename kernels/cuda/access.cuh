// One thread's loads and stores of a run of values: 16 bytes at a time where the run is whole and aligned.
#pragma once

#include <cuda_runtime.h>

#include "fpmix/fp8.h"
#include "fpmix/half.h"
#include "fpmix/shapes.h"

#define FPMIX_DEVICE static __device__ __forceinline__
#define FPMIX_EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

namespace fpmix {

// How many of a run's `most` values exist, if `left` remain from its start.
FPMIX_DEVICE int within(int64_t left, int most) { return left >= most ? most : left > 0 ? int(left) : 0; }

// The codes of values [at, at + kCount) of an array. Those from `count` on are zero, and are not read.
template <class Code, int kCount>
FPMIX_DEVICE void load_codes(const void* array, int64_t at, int count, uint32_t (&codes)[kCount]) {
  constexpr int kWords = kCount * sizeof(Code) / 4, kPerWord = 4 / sizeof(Code);
  const Code* from = static_cast<const Code*>(array);
  if (count == kCount && reinterpret_cast<uintptr_t>(from + at) % (kWords < 4 ? 8 : 16) == 0) {
    uint32_t words[kWords];
    if constexpr (kWords == 2) {
      const uint2 pair = *reinterpret_cast<const uint2*>(from + at);
      words[0] = pair.x, words[1] = pair.y;
    } else {
      FPMIX_EACH(i, kWords / 4) {
        const uint4 four = reinterpret_cast<const uint4*>(from + at)[i];
        words[4 * i] = four.x, words[4 * i + 1] = four.y, words[4 * i + 2] = four.z, words[4 * i + 3] = four.w;
      }
    }
    FPMIX_EACH(i, kCount) codes[i] = Code(words[i / kPerWord] >> (i % kPerWord * 8 * sizeof(Code)));
  } else {
    FPMIX_EACH(i, kCount) codes[i] = i < count ? from[at + i] : 0;
  }
}

// Each code must fit.
template <class Code, int kCount>
FPMIX_DEVICE void store_codes(void* array, int64_t at, int count, const uint32_t (&codes)[kCount]) {
  constexpr int kWords = kCount * sizeof(Code) / 4, kPerWord = 4 / sizeof(Code);
  Code* to = static_cast<Code*>(array);
  if (count == kCount && reinterpret_cast<uintptr_t>(to + at) % (kWords < 4 ? 8 : 16) == 0) {
    uint32_t words[kWords] = {};
    FPMIX_EACH(i, kCount) words[i / kPerWord] |= codes[i] << (i % kPerWord * 8 * sizeof(Code));
    if constexpr (kWords == 2) {
      *reinterpret_cast<uint2*>(to + at) = uint2{words[0], words[1]};
    } else {
      FPMIX_EACH(i, kWords / 4) {
        reinterpret_cast<uint4*>(to + at)[i] = uint4{words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
      }
    }
  } else {
    FPMIX_EACH(i, kCount) if (i < count) to[at + i] = Code(codes[i]);
  }
}

template <int kCount>
FPMIX_DEVICE void load_floats(const void* array, int64_t type, int64_t at, int count, float (&x)[kCount]) {
  uint32_t codes[kCount];
  if (type == FPMIX_F32) {
    load_codes<uint32_t>(array, at, count, codes);
    FPMIX_EACH(i, kCount) x[i] = reinterpret<float>(codes[i]);
    return;
  }
  load_codes<uint16_t>(array, at, count, codes);
  if (type == FPMIX_BF16) {
    FPMIX_EACH(i, kCount) x[i] = decode_bf16<float>(codes[i]);
  } else {
    FPMIX_EACH(i, kCount) x[i] = decode_f16<float>(codes[i]);
  }
}

// Rounds to nearest even.
template <int kCount>
FPMIX_DEVICE void store_floats(void* array, int64_t type, int64_t at, int count, const float (&x)[kCount]) {
  uint32_t codes[kCount];
  if (type == FPMIX_F32) {
    FPMIX_EACH(i, kCount) codes[i] = bits_of(x[i]);
    return store_codes<uint32_t>(array, at, count, codes);
  }
  if (type == FPMIX_BF16) {
    FPMIX_EACH(i, kCount) codes[i] = encode_bf16(x[i]);
  } else {
    FPMIX_EACH(i, kCount) codes[i] = encode_f16(x[i]);
  }
  store_codes<uint16_t>(array, at, count, codes);
}

template <int kFormat>
FPMIX_DEVICE float decode_fp8(uint32_t code, float scale) {
  return dequantized<kFormat>(decode_f16<float>(uint16_t(fp8_as_f16<kFormat>(int16_t(code << 8)))), scale);
}

template <int kCount>
FPMIX_DEVICE void load_fp8(const void* array, int64_t format, float scale, int64_t at, int count, float (&x)[kCount]) {
  uint32_t codes[kCount];
  load_codes<uint8_t>(array, at, count, codes);
  if (format == FPMIX_E4M3) {
    FPMIX_EACH(i, kCount) x[i] = decode_fp8<FPMIX_E4M3>(codes[i], scale);
  } else {
    FPMIX_EACH(i, kCount) x[i] = decode_fp8<FPMIX_E5M2>(codes[i], scale);
  }
}

// How many runs of 8 values an FP8 tensor has. No run crosses a row's end.
FPMIX_INLINE int64_t run_count(const fpmix_qtensor& q) { return q.batch * q.rows * divide_up(q.columns, 8); }

// Decodes one of them. Returns how many values it has, and sets `at` to where the first lies.
FPMIX_DEVICE int load_run(const fpmix_qtensor& q, int64_t run, int64_t& at, float (&x)[8]) {
  const int64_t across = divide_up(q.columns, 8), row = run / across, column = run % across * 8;
  const int count = within(q.columns - column, 8);
  at = row * q.columns + column;
  load_fp8(q.data, q.format, scales_of_row(q, row / q.rows, row % q.rows)[tile_index(column, q.tile_columns)], at, count, x);
  return count;
}

}  // namespace fpmix
