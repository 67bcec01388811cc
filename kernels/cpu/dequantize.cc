#include <algorithm>
#include <new>

#include "fpmix/shapes.h"
#include "loops.h"
#include "parallel.h"

fpmix_error fpmix_dequantize(const fpmix_qtensor* q, void* out, int64_t type, const fpmix_threads* threads) try {
  using namespace fpmix;
  if (!q) return "dequantize: null argument";
  if (fpmix_error error = validate(*q)) return error;
  if (!is_float(type)) return "dequantize: unknown output type";
  const int64_t rows = q->batch * q->rows, columns = q->columns;
  if (!rows || !columns) return nullptr;
  if (!out) return "dequantize: null buffer";

  constexpr int64_t kTask = 1 << 16;
  const int64_t height = divide_up(kTask, columns), across = divide_up(columns, kTask);
  const Loops& loops = active_loops();
  parallel_for(threads, divide_up(rows, height) * across, [&](int64_t task, int64_t) {
    const int64_t top = task / across * height, begin = task % across * kTask;
    for (int64_t row = top; row < std::min(top + height, rows); ++row) {
      char* to = static_cast<char*>(out) + row * columns * bytes_of(type);
      loops.decode(*q, row, begin, std::min(begin + kTask, columns), to, type);
    }
  });
  return nullptr;
} catch (const std::bad_alloc&) {
  return "dequantize: out of memory";
}
