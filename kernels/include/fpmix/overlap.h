// Finds buffers that share memory, which threads writing in place would race on.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace fpmix {

struct Span {
  Span(const void* data, int64_t bytes) : begin(reinterpret_cast<uintptr_t>(data)), end(begin + bytes) {}
  bool operator==(const Span& other) const { return begin == other.begin && end == other.end; }
  uintptr_t begin, end;
};

// The memory that one call uses.
class Footprint {
 public:
  void reads(Span span) { add(span, false); }
  void writes(Span span) { add(span, true); }

  // For an input that may coincide with this output, since each value is read before its own place is written.
  void reads_unless_it_is(Span span, Span output) {
    if (!(span == output)) reads(span);
  }

  // Whether anything that is written shares memory with anything else.
  bool overlaps() {
    std::sort(uses_.begin(), uses_.end(), [](const Use& a, const Use& b) { return a.span.begin < b.span.begin; });
    uintptr_t used_until = 0, written_until = 0;
    for (const auto& [span, written] : uses_) {
      if (span.begin < (written ? used_until : written_until)) return true;
      used_until = std::max(used_until, span.end);
      if (written) written_until = span.end;
    }
    return false;
  }

 private:
  struct Use {
    Span span;
    bool written;
  };

  void add(Span span, bool written) {
    if (span.end > span.begin) uses_.push_back({span, written});
  }

  std::vector<Use> uses_;
};

}  // namespace fpmix
