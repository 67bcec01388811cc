// Finds buffers that share memory, which threads writing in place would race on.
#include <algorithm>
#include <new>
#include <vector>

#include "fpmix/shapes.h"

namespace {

struct Span {
  uintptr_t begin, end;
  bool written;
};

Span span(const void* data, int64_t size, int64_t type, bool written) {
  const uintptr_t begin = reinterpret_cast<uintptr_t>(data);
  return {begin, begin + size * fpmix::bytes_of(type), written};
}

}  // namespace

int fpmix_unscale_overlaps(const fpmix_unscale_item* items, int64_t count) try {
  std::vector<Span> spans;
  for (int64_t i = 0; i < count; ++i) {
    const fpmix_unscale_item& item = items[i];
    const Span out = span(item.out, item.size, item.out_type, true);
    if (out.end > out.begin) spans.push_back(out);
    for (const Span in : {span(item.grad, item.size, item.grad_type, false),
                          span(item.add_to, item.size, item.add_type, false)}) {
      if (in.end > in.begin && (in.begin != out.begin || in.end != out.end)) spans.push_back(in);
    }
  }
  std::sort(spans.begin(), spans.end(), [](const Span& a, const Span& b) { return a.begin < b.begin; });
  uintptr_t used_until = 0, written_until = 0;
  for (const Span& next : spans) {
    if (next.begin < (next.written ? used_until : written_until)) return 1;
    used_until = std::max(used_until, next.end);
    if (next.written) written_until = next.end;
  }
  return 0;
} catch (const std::bad_alloc&) {
  return 1;
}
