// The inner loop of Adam. A block passes through L1 as float32: widened, stepped, then narrowed.
//
// The work is cut into many short loops. One long one would wait on its own square roots and divisions.
#pragma once

#include "bytes.h"
#include "fpmix/adam.h"

namespace fpmix {
namespace {

constexpr int kBlockVectors = kAdamBlock / kLanes;
using Integers = Ints<Floats>;

// Where a block's arrays lie. It is always whole: a short one is staged through copies.
struct BlockData {
  char *weight, *m, *v;
  const char* grad;
};

template <class Code>
FPMIX_INLINE Floats load_codes(const char* from) {
  typedef Code Codes __attribute__((vector_size(sizeof(Code) * kLanes)));
  if constexpr (sizeof(Code) == 2) return convert<Floats>(Integers(widen(load_raw<Shorts>(from))));
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m128i bytes = _mm_cvtsi64_si128(load_raw<int64_t>(from));
  return convert<Floats>(Integers(Code(-1) < 0 ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes)));
#endif
  return convert<Floats>(__builtin_convertvector(load_raw<Codes>(from), Integers));
}

template <class Code>
FPMIX_INLINE void store_block(char* to, const Words* codes) {
  if constexpr (sizeof(Code) == 2) {
    for (int i = 0; i < kBlockVectors; ++i) store_raw(to + i * sizeof(Shorts), narrow(codes[i]));
  } else {
    for (int i = 0; i < kAdamBlock; i += kGroup) store_codes(reinterpret_cast<uint8_t*>(to) + i, codes + i / kLanes);
  }
}

// The block's values as float32: where they are, or else in `spare`.
FPMIX_INLINE char* as_floats(const char* from, int64_t type, const float* scale, Floats* spare) {
  if (type == FPMIX_F32) return const_cast<char*>(from);
  if (type == FPMIX_E4M3) {
    const Floats scales = splat<Floats>(*scale);
    for (int i = 0; i < kAdamBlock; i += 16) {
      decode_16<FPMIX_E4M3>(reinterpret_cast<const uint8_t*>(from) + i, [&](int) { return scales; }, spare + i / kLanes);
    }
  } else {
    dispatch<FPMIX_F16, FPMIX_BF16>(type, [&](auto half) {
      for (int i = 0; i < kBlockVectors; ++i) spare[i] = load<decltype(half)::value>(from + i * sizeof(Shorts));
    });
  }
  return reinterpret_cast<char*>(spare);
}

template <class Code>
FPMIX_INLINE void encode_moments(const BlockData& data, Floats* m, const Floats* sqrt_v, const Words* noise,
                                 float levels, float& m_scale, float& v_scale) {
  Words codes[kBlockVectors], largest{};
  for (int i = 0; i < kBlockVectors; ++i) largest = larger(largest, magnitude_bits(sqrt_v[i]));
  v_scale = reinterpret<float>(largest_lane(largest));
  const float unit = v_unit(v_scale, levels), per_v_unit = per_unit(unit);
  Floats v_codes[kBlockVectors], chances[kBlockVectors];
  for (int i = 0; i < kBlockVectors; ++i) {
    v_codes[i] = code_below(sqrt_v[i] * per_v_unit, levels);
    chances[i] = chance_for_v<Floats>(noise[i]);
  }
  for (int i = 0; i < kBlockVectors; ++i) {
    v_codes[i] = encode_sqrt_v(sqrt_v[i], sqrt_v[i] * per_v_unit, v_codes[i], chances[i]);
  }
  largest = Words{};
  for (int i = 0; i < kBlockVectors; ++i) {
    codes[i] = Words(convert<Integers>(v_codes[i]));
    m[i] = relative_m(m[i], decode_sqrt_v(v_codes[i], unit));
    largest = larger(largest, magnitude_bits(m[i]));
  }
  m_scale = reinterpret<float>(largest_lane(largest));
  store_block<Code>(data.v, codes);
  const float per_m_unit = per_unit(m_unit(m_scale));
  for (int i = 0; i < kBlockVectors; ++i) codes[i] = Words(convert<Integers>(encode_m(m[i], per_m_unit, noise[i]))) & 0xffu;
  store_block<int8_t>(data.m, codes);
}

// `Code` is the type of v as stored. `element` is the number of the block's first.
template <class Code>
FPMIX_INLINE void step_block(const fpmix_adam_item& item, const AdamStep& step, const BlockData& data, int64_t block,
                             uint32_t element) {
  constexpr bool kCoded = sizeof(Code) < 4;
  Floats grad_spare[kBlockVectors], weight_spare[kBlockVectors], m[kBlockVectors], sqrt_v[kBlockVectors];
  const char* grad = as_floats(data.grad, item.grad_type, item.grad_scale ? item.grad_scale + block : nullptr, grad_spare);
  char* weight = as_floats(data.weight, item.weight_type, nullptr, weight_spare);
  const float levels = v_levels(item.v_type);
  const float old_v_unit = kCoded ? v_unit(item.v_scale[block], levels) : 0, old_m_unit = kCoded ? m_unit(item.m_scale[block]) : 0;

  Floats seen[kBlockVectors];
  if constexpr (kCoded) {
    for (int i = 0; i < kBlockVectors; ++i) {
      const Floats old = decode_sqrt_v(load_codes<Code>(data.v + i * kLanes * sizeof(Code)), old_v_unit);
      m[i] = load_codes<int8_t>(data.m + i * kLanes) * old_m_unit * old, sqrt_v[i] = old * old;
    }
  }
  for (int i = 0; i < kBlockVectors; ++i) {
    const int64_t at = i * sizeof(Floats);
    if constexpr (!kCoded) {
      m[i] = load_raw<Floats>(data.m + at), sqrt_v[i] = load_raw<Floats>(data.v + at);
      if (at % 64 == 0) prefetch(data.m + at, kPage / 2), prefetch(data.v + at, kPage / 2);
    }
    seen[i] = update_moments(step, load_raw<Floats>(grad + at), load_raw<Floats>(weight + at), m[i], sqrt_v[i]);
    if constexpr (!kCoded) store_raw(data.m + at, m[i]), store_raw(data.v + at, sqrt_v[i]);
    sqrt_v[i] = root(sqrt_v[i]);
  }
  for (int i = 0; i < kBlockVectors; ++i) {
    const int64_t at = i * sizeof(Floats);
    if (!kCoded && at % 64 == 0) prefetch(grad + at, kPage / 2), prefetch(weight + at, kPage / 2);
    store_raw(weight + at, updated_weight(step, seen[i], load_raw<Floats>(weight + at), m[i], sqrt_v[i]));
  }
  if (!kCoded && item.weight_type == FPMIX_F32) return;

  Words noise[kBlockVectors], elements;
  for (int lane = 0; lane < kLanes; ++lane) elements[lane] = lane;
  elements += element;
  for (int i = 0; i < kBlockVectors; ++i, elements += kLanes) noise[i] = noise_of(elements, step.key);
  if (item.weight_type != FPMIX_F32) {
    dispatch<FPMIX_F16, FPMIX_BF16>(item.weight_type, [&](auto half) {
      constexpr int kType = decltype(half)::value;
      for (int i = 0; i < kBlockVectors; ++i) {
        const Floats w = rounded_at_random<kType>(weight_spare[i], noise[i]);
        store_raw(data.weight + i * sizeof(Shorts), kType == FPMIX_F16 ? narrow_f16(w) : narrow(bits_of(w) >> 16));
      }
    });
  }
  if constexpr (kCoded) encode_moments<Code>(data, m, sqrt_v, noise, levels, item.m_scale[block], item.v_scale[block]);
}

template <class Code>
void step_blocks(const fpmix_adam_item item, const AdamStep step, int64_t begin, int64_t end) {
  const int64_t across = divide_up(item.columns, kAdamBlock);
  const int64_t sizes[] = {bytes_of(item.weight_type), sizeof(Code) < 4 ? 1 : 4, sizeof(Code), bytes_of(item.grad_type)};
  void* const arrays[] = {item.weight, item.m, item.v, const_cast<void*>(item.grad)};
  int64_t column = begin % across * kAdamBlock, element = begin / across * item.columns + column;
  for (int64_t block = begin; block < end; ++block) {
    const int64_t count = smaller<int64_t>(item.columns - column, kAdamBlock);
    char spare[4][4 * kAdamBlock], *at[4];
#pragma GCC unroll 4
    for (int a = 0; a < 4; ++a) {
      at[a] = static_cast<char*>(arrays[a]) + element * sizes[a];
      if (sizes[a] < 4 || sizeof(Code) < 4) {
        for (int line = 0; line < kAdamBlock * sizes[a]; line += 64) prefetch(at[a], kPage / 2 + line);
      }
      if (count < kAdamBlock) at[a] = static_cast<char*>(memcpy(memset(spare[a], 0, sizeof spare[a]), at[a], count * sizes[a]));
    }
    step_block<Code>(item, step, {at[0], at[1], at[2], at[3]}, block, uint32_t(element));
    for (int a = 0; a < 3 && count < kAdamBlock; ++a) {
      memcpy(static_cast<char*>(arrays[a]) + element * sizes[a], spare[a], count * sizes[a]);
    }
    element += count;
    column = column + count == item.columns ? 0 : column + count;
  }
}

void adam_blocks(const fpmix_adam_item& item, const AdamStep& step, int64_t begin, int64_t end) {
  const auto run = item.v_type == FPMIX_U8 ? step_blocks<uint8_t> : item.v_type == FPMIX_I16 ? step_blocks<uint16_t> : step_blocks<float>;
  run(item, step, begin, end);
}

}  // namespace
}  // namespace fpmix
