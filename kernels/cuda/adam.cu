// Adam. Sixteen threads share one block of 128 values, and find its scales by shuffles.
#include "access.cuh"
#include "fpmix/adam.h"
#include "launch.cuh"

namespace fpmix {
namespace {

constexpr int kRun = 8, kSharing = kAdamBlock / kRun, kAtOnce = kThreads / kSharing, kChunkBlocks = 8 * kAtOnce;
using Run = float[kRun];

FPMIX_DEVICE float largest_in_block(const Run& x) {
  uint32_t largest = 0;
  FPMIX_EACH(i, kRun) largest = larger(largest, magnitude_bits(x[i]));
  for (int distance = kSharing / 2; distance; distance /= 2) largest = larger(largest, __shfl_xor_sync(~0u, largest, distance));
  return reinterpret<float>(largest);
}

template <class Code>
FPMIX_DEVICE void decode_moments(const fpmix_adam_item& item, int64_t block, int64_t at, int count, Run& m, Run& v) {
  uint32_t m_codes[kRun], v_codes[kRun];
  load_codes<uint8_t>(item.m, at, count, m_codes);
  load_codes<Code>(item.v, at, count, v_codes);
  const float of_v = count ? v_unit(item.v_scale[block], v_levels(item.v_type)) : 0, of_m = count ? m_unit(item.m_scale[block]) : 0;
  FPMIX_EACH(i, kRun) {
    const float sqrt_v = decode_sqrt_v(float(v_codes[i]), of_v);
    m[i] = float(int8_t(m_codes[i])) * of_m * sqrt_v, v[i] = sqrt_v * sqrt_v;
  }
}

// The whole warp must call it, even threads with no values.
template <class Code>
FPMIX_DEVICE void encode_moments(const fpmix_adam_item& item, int64_t block, int64_t at, int count, Run& m,
                                 const Run& sqrt_v, const uint32_t (&noise)[kRun]) {
  uint32_t codes[kRun];
  const float levels = v_levels(item.v_type), v_scale = largest_in_block(sqrt_v);
  const float unit = v_unit(v_scale, levels), per_v_unit = per_unit(unit);
  FPMIX_EACH(i, kRun) {
    const float squared = sqrt_v[i] * per_v_unit;
    const float code = encode_sqrt_v(sqrt_v[i], squared, code_below(squared, levels), chance_for_v<float>(noise[i]));
    codes[i] = uint32_t(code), m[i] = relative_m(m[i], decode_sqrt_v(code, unit));
  }
  store_codes<Code>(item.v, at, count, codes);
  const float m_scale = largest_in_block(m), per_m_unit = per_unit(m_unit(m_scale));
  FPMIX_EACH(i, kRun) codes[i] = uint8_t(int32_t(encode_m(m[i], per_m_unit, noise[i])));
  store_codes<uint8_t>(item.m, at, count, codes);
  __syncwarp();  // all have read the old scales
  if (count && threadIdx.x % kSharing == 0) item.m_scale[block] = m_scale, item.v_scale[block] = v_scale;
}

// `Code` is the type of v as stored.
template <class Code>
FPMIX_DEVICE void step_chunk(const fpmix_adam_item& item, const AdamStep& step, int64_t chunk) {
  constexpr bool kCoded = sizeof(Code) < 4;
  const int64_t across = divide_up(item.columns, kAdamBlock), blocks = item.rows * across;
  for (int64_t first = chunk * kChunkBlocks; first < smaller((chunk + 1) * kChunkBlocks, blocks); first += kAtOnce) {
    const int64_t block = first + threadIdx.x / kSharing, row = block / across;
    const int64_t column = (block - row * across) * kAdamBlock + threadIdx.x % kSharing * kRun, at = row * item.columns + column;
    const int count = block < blocks ? within(item.columns - column, kRun) : 0;

    Run grad, weight, m, v;
    if (item.grad_type == FPMIX_E4M3) load_fp8(item.grad, FPMIX_E4M3, count ? item.grad_scale[block] : 0, at, count, grad);
    else load_floats(item.grad, item.grad_type, at, count, grad);
    load_floats(item.weight, item.weight_type, at, count, weight);
    if constexpr (kCoded) decode_moments<Code>(item, block, at, count, m, v);
    else load_floats(item.m, FPMIX_F32, at, count, m), load_floats(item.v, FPMIX_F32, at, count, v);

    FPMIX_EACH(i, kRun) grad[i] = update_moments(step, grad[i], weight[i], m[i], v[i]);
    if constexpr (!kCoded) store_floats(item.m, FPMIX_F32, at, count, m), store_floats(item.v, FPMIX_F32, at, count, v);
    uint32_t noise[kRun];
    FPMIX_EACH(i, kRun) {
      v[i] = root(v[i]);
      weight[i] = updated_weight(step, grad[i], weight[i], m[i], v[i]);
      noise[i] = kCoded || item.weight_type != FPMIX_F32 ? noise_of(uint32_t(at + i), step.key) : 0;
    }
    if (item.weight_type == FPMIX_BF16) {
      FPMIX_EACH(i, kRun) weight[i] = rounded_at_random<FPMIX_BF16>(weight[i], noise[i]);
    } else if (item.weight_type == FPMIX_F16) {
      FPMIX_EACH(i, kRun) weight[i] = rounded_at_random<FPMIX_F16>(weight[i], noise[i]);
    }
    store_floats(item.weight, item.weight_type, at, count, weight);
    if constexpr (kCoded) encode_moments<Code>(item, block, at, count, m, v, noise);
  }
}

__global__ void __launch_bounds__(kThreads)
    adam_kernel(const __grid_constant__ Table<fpmix_adam_item> table, const float* scale, const float* factor,
                const uint8_t* found_inf, const int32_t* seed) {
  __shared__ AdamStep step;
  if (*found_inf) return;
  int64_t chunk = blockIdx.x;
  const fpmix_adam_item& item = table.find(chunk);
  if (threadIdx.x == 0) step = adam_step(item, *scale, *factor, *seed);
  __syncthreads();
  if (item.v_type == FPMIX_U8) step_chunk<uint8_t>(item, step, chunk);
  else if (item.v_type == FPMIX_I16) step_chunk<uint16_t>(item, step, chunk);
  else step_chunk<uint32_t>(item, step, chunk);
}

}  // namespace
}  // namespace fpmix

fpmix_error fpmix_adam(const fpmix_adam_item* items, int64_t count, const float* scale, const float* factor,
                       const uint8_t* found_inf, const int32_t* seed, const fpmix_context* context) {
  using namespace fpmix;
  if (fpmix_error error = check_items(items, count, scale && factor && found_inf && seed)) return error;
  Queue queue(context);
  in_tables(
      items, count, [](fpmix_adam_item& item) { return divide_up(arrange_blocks(item), kChunkBlocks); },
      [&](const Table<fpmix_adam_item>& table) { queue.launch(adam_kernel, table.chunks(), table, scale, factor, found_inf, seed); });
  return queue.error();
}
