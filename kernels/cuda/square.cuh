// How a block holds a square of 128 by 128 values in registers, and moves it to and from memory.
//
// A square is 128 lines, each in 16 parts of 8 values. Half a warp moves one line at a time, so its accesses are adjacent.
#pragma once

#include "access.cuh"
#include "launch.cuh"

namespace fpmix {

constexpr int kSide = 128, kPart = 8, kParts = kSide / kPart;
static_assert(kParts * kParts == kThreads, "the threads must cover a square");

// One thread's share of a square: the same part of 8 neighbouring lines.
using Patch = float[kPart][kPart];
using PatchCodes = uint32_t[kPart][kPart / 4];

FPMIX_DEVICE int own_part() { return threadIdx.x % kParts; }
FPMIX_DEVICE int own_band() { return threadIdx.x / kParts; }
FPMIX_DEVICE int own_line(int i) { return own_band() * kPart + i; }

// Where a square's first value lies.
struct Corner {
  int64_t matrix, row, column;
};

// Where a square's lines lie in a tensor. They are pieces of neighbouring rows, or, if `folded`, of one row in turn.
struct Lines {
  __device__ Lines(const fpmix_qtensor& shape, const Corner& corner, bool folded) {
    const int left = within(shape.columns - corner.column, kSide * kSide);
    first = (corner.matrix * shape.rows + corner.row) * shape.columns + corner.column;
    stride = folded ? kSide : shape.columns;
    count = folded ? (left + kSide - 1) / kSide : within(shape.rows - corner.row, kSide);
    length = smaller(left, kSide);
    last_length = folded ? left - (count - 1) * kSide : length;
  }

  __device__ bool are_whole() const { return count == kSide && last_length == kSide; }

  __device__ int length_of(int line) const { return line < count - 1 ? length : line < count ? last_length : 0; }

  // Where this thread's part of its i-th line starts, and how many values it has.
  __device__ int64_t own_start(int i) const { return first + own_line(0) * stride + own_part() * kPart + i * stride; }
  __device__ int own_count(int i) const { return smaller(larger(length_of(own_line(i)) - own_part() * kPart, 0), kPart); }

  // Whether every part in this array is either absent, or whole and aligned.
  template <class Code>
  __device__ bool are_aligned_in(const Code* array) const {
    return is_aligned<kPart * sizeof(Code) / 4>(array + first) && stride % kPart == 0 && last_length % kPart == 0;
  }

  // This thread's part exists in its i-th line if i is less than this.
  __device__ int own_lines() const {
    const int start = own_part() * kPart;
    return (start < last_length ? count : start < length ? count - 1 : 0) - own_line(0);
  }

  int64_t first, stride;
  int count, length, last_length;
};

template <class Code, int kWords>
FPMIX_DEVICE void load_patch_words(const Code* array, const Lines& lines, uint32_t (&words)[kPart][kWords]) {
  if (lines.are_aligned_in(array)) {
    FPMIX_EACH(i, kPart) if (i < lines.own_lines()) load_aligned(array + lines.own_start(i), words[i]);
  } else if (lines.are_whole()) {
    FPMIX_EACH(i, kPart) load_singly(array + lines.own_start(i), kPart, words[i]);
  } else {
    FPMIX_EACH(i, kPart) load_singly(array + lines.own_start(i), lines.own_count(i), words[i]);
  }
}

// Values beyond the tensor's edge are zero.
FPMIX_DEVICE void load_patch(const void* array, int64_t type, const Lines& lines, Patch& x) {
  if (type == FPMIX_F32) {
    uint32_t words[kPart][kPart] = {};
    load_patch_words(static_cast<const uint32_t*>(array), lines, words);
    FPMIX_EACH(i, kPart) unpack_floats<FPMIX_F32>(words[i], x[i]);
    return;
  }
  uint32_t words[kPart][kPart / 2] = {};
  load_patch_words(static_cast<const uint16_t*>(array), lines, words);
  if (type == FPMIX_BF16) {
    FPMIX_EACH(i, kPart) unpack_floats<FPMIX_BF16>(words[i], x[i]);
  } else {
    FPMIX_EACH(i, kPart) unpack_floats<FPMIX_F16>(words[i], x[i]);
  }
}

// Stores a whole line that may start at any address. Stores of single bytes would each cost a write to the L2 cache, so
// each thread takes the end of its neighbour's part, which makes an aligned word.
FPMIX_DEVICE void store_shifted(uint8_t* own_start, const uint32_t (&codes)[kPart / 4]) {
  const int shift = reinterpret_cast<uintptr_t>(own_start) % kPart, part = own_part();
  const uint64_t own = uint64_t(codes[1]) << 32 | codes[0];
  const uint64_t before = __shfl_sync(~0u, own, (part + kParts - 1) % kParts, kParts);
  const uint64_t word = shift ? own << 8 * shift | before >> (64 - 8 * shift) : own;
  if (part > 0) *reinterpret_cast<uint64_t*>(own_start - shift) = word;
  // The first thread's word holds the line's last bytes, and then its first.
  const uint64_t ends = __shfl_sync(~0u, word, 0, kParts);
  if (part < kPart) own_start[(part - shift + kSide) % kSide - part * kPart] = uint8_t(ends >> 8 * part);
}

// The whole block must call it.
FPMIX_DEVICE void store_patch(uint8_t* array, const Lines& lines, const PatchCodes& codes) {
  if (lines.are_aligned_in(array)) {
    FPMIX_EACH(i, kPart) if (i < lines.own_lines()) store_aligned(array + lines.own_start(i), codes[i]);
  } else if (lines.are_whole()) {
    FPMIX_EACH(i, kPart) store_shifted(array + lines.own_start(i), codes[i]);
  } else {
    FPMIX_EACH(i, kPart) store_words<uint8_t>(array, lines.own_start(i), lines.own_count(i), codes[i]);
  }
}

// Gives each thread the codes of the thread that mirrors it across the diagonal. The whole block must call it, once.
FPMIX_DEVICE void swap_across_diagonal(PatchCodes& codes) {
  // The gap at the end of a row puts a column's words in different banks.
  __shared__ uint2 passed[kPart][kParts][kParts + 1];
  FPMIX_EACH(i, kPart) store_aligned(&passed[i][own_part()][own_band()], codes[i]);
  __syncthreads();
  FPMIX_EACH(i, kPart) load_aligned(&passed[i][own_band()][own_part()], codes[i]);
}

}  // namespace fpmix
