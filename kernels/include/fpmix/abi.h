/* The C ABI that both frameworks call. fpmix_kernels/abi.py mirrors these layouts.
 *
 * Every field is 8 bytes wide, so no layout depends on padding. Buffers are dense and need only
 * their element's alignment. A function returns NULL, or a static message if it refused the call,
 * in which case it wrote nothing.
 */
#ifndef FPMIX_ABI_H_
#define FPMIX_ABI_H_

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FPMIX_EXPORT __attribute__((visibility("default")))

/* Raised with every change to this file, so that a stale build is refused. */
#define FPMIX_ABI_VERSION 1
FPMIX_EXPORT int64_t fpmix_abi_version(void);

typedef const char* fpmix_error;

enum { FPMIX_NONE, FPMIX_F32, FPMIX_F16, FPMIX_BF16, FPMIX_F64 };

/* The threads that a call may use. Borrowing the framework's own avoids competing with them while
 * they spin. With neither `submit` nor `openmp`, the call starts threads and joins them. */
typedef struct {
  int64_t count;
  void (*submit)(void* pool, void (*task)(void*), void* argument);
  void* pool;
  /* The OpenMP runtime's GOMP_parallel. Ignored in a forked child, where it would hang. */
  void (*openmp)(void (*task)(void*), void* argument, unsigned count, unsigned flags);
} fpmix_threads;

/* The instruction set in use; the best that the processor has, until another is selected. */
FPMIX_EXPORT const char* fpmix_isa(void);
/* The index-th instruction set that the processor has, worst first; NULL past the last. */
FPMIX_EXPORT const char* fpmix_supported_isa(int64_t index);
FPMIX_EXPORT fpmix_error fpmix_select_isa(const char* name);

/* out = grad / scale + add_to / add_scale. A type of FPMIX_NONE leaves that buffer out. `out` is
 * float32 or bfloat16, and may be an input of its own type. float64 mixes with no other type. */
typedef struct {
  const void* grad;
  const void* add_to;
  void* out;
  int64_t size;
  int64_t grad_type, add_type, out_type;
} fpmix_unscale_item;

FPMIX_EXPORT fpmix_error fpmix_unscale(const fpmix_unscale_item* items, int64_t count,
                                       const float* scale, const float* add_scale,
                                       uint8_t* found_inf, float* norm,
                                       const fpmix_threads* threads);

/* Whether an output shares memory with anything but an input of its own item that it coincides
 * with. fpmix_unscale's results are then undefined. */
FPMIX_EXPORT int fpmix_unscale_overlaps(const fpmix_unscale_item* items, int64_t count);

typedef struct {
  double growth_factor, backoff_factor, min_scale, max_scale; /* float32 values */
  int64_t growth_interval, hysteresis, dynamic;
} fpmix_scale_rule;

enum {
  FPMIX_GROWTH_TRACKER,
  FPMIX_HYSTERESIS_TRACKER,
  FPMIX_SKIPPED_STEPS,
  FPMIX_CONSECUTIVE_SKIPS,
  FPMIX_COUNTERS
};

/* Advances `scale` and the FPMIX_COUNTERS `counters` by one step, in place. */
FPMIX_EXPORT fpmix_error fpmix_update_scale(float* scale, int32_t* counters,
                                            const uint8_t* found_inf,
                                            const fpmix_scale_rule* rule);

#ifdef __cplusplus
}
#endif

#endif
