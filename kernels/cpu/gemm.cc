// The FP8 product: validates, cuts the result into blocks, and gives each to a thread.
#include <algorithm>
#include <new>

#include "fpmix/checks.h"
#include "loops.h"
#include "parallel.h"
#include "scratch.h"

namespace fpmix {
namespace {

// With this many rows, the packed block of `a` takes about half of a small L2 cache.
constexpr int64_t kMostRows = 264, kMostColumns = 1024;
// Multiply-adds that are worth a task of their own.
constexpr int64_t kLeastWork = 1 << 20;

// The size of the fewest equal parts that are no larger than `most`.
int64_t even_part(int64_t size, int64_t most, int64_t multiple) {
  return std::min(round_up(divide_up(size, divide_up(size, most)), multiple), round_up(size, multiple));
}

void matmul(const fpmix_qtensor& a, const fpmix_qtensor& b, char* out, int64_t type, const fpmix_context* threads) {
  const int64_t m = a.rows, n = b.rows, k = a.columns, workers = worker_count(threads);
  int64_t rows = std::min(even_part(m, kMostRows, 12), m), columns = even_part(n, kMostColumns, kGroup);
  const auto tasks = [&] { return divide_up(m, rows) * divide_up(n, columns); };
  // Smaller blocks decode more often, so they are halved only to keep every thread busy.
  while (workers > 1 && tasks() < 4 * workers && std::max<int64_t>(rows, 8) * columns * k > 2 * kLeastWork) {
    const bool shared_evenly = tasks() % workers == 0;
    if (columns > (shared_evenly ? 256 : 64) && columns >= rows) columns = round_up(columns / 2, kGroup);
    else if (rows > 48 && !shared_evenly) rows = round_up(rows / 2, 12);
    else break;
  }
  const Loops& loops = active_loops();
  // With few rows all of K fits at once, and `b` is then read just once, from start to end.
  const int64_t depth = std::min(kMostRows * loops.packed_depth / rows / kChunkDepth * kChunkDepth, round_up(k, kChunkDepth));

  const Scratch<float> packed(workers, rows * depth), sums(workers, rows * (depth < k ? columns : kGroup));
  const int64_t down = divide_up(m, rows);
  parallel_for(threads, tasks(), [&](int64_t task, int64_t worker) {
    const int64_t row = task % down * rows, column = task / down * columns;
    const Block block{row,   std::min(rows, m - row), column,         std::min(columns, n - column),
                      depth, packed.of(worker),       sums.of(worker)};
    loops.multiply(a, b, block, out, type);
  });
}

}  // namespace
}  // namespace fpmix

fpmix_error fpmix_matmul_nt(const fpmix_qtensor* a, const fpmix_qtensor* b, void* out, int64_t type, int64_t flags,
                            const fpmix_context* threads) try {
  using namespace fpmix;
  if (fpmix_error error = check_matmul(a, b, out, type, flags)) return error;
  if (!a->rows || !b->rows) return nullptr;
  if (a->columns) matmul(*a, *b, static_cast<char*>(out), type, threads);
  else memset(out, 0, a->rows * b->rows * bytes_of(type));
  return nullptr;
} catch (const std::bad_alloc&) {
  return "matmul_nt: out of memory";
}
