// Where XLA has put a call's arguments and results.
//
// On a GPU, XLA may fuse a call with the slicing of its arguments and the updates that its results go into. The fused call
// loses its aliasing, so a result need not start out as its argument. And where one array is both sliced and updated,
// nothing that a handler is told keeps a result clear of the arguments.
#pragma once

#include <vector>

#include "bridge.h"
#include "fpmix/copy.h"
#include "fpmix/overlap.h"

namespace fpmix {

template <class Buffer>
Span span_of(const Buffer& buffer) {
  return {buffer.untyped_data(), int64_t(buffer.size_bytes())};
}

class Buffers {
 public:
  template <class... Arguments>
  void read(const Arguments&... arguments) {
    (footprint_.reads(span_of(arguments)), ...);
  }

  template <class... Results>
  void write(const Results&... results) {
    (footprint_.writes(span_of(results)), ...);
  }

  // An argument that the result may replace value by value.
  template <class Buffer>
  void read_for(const Buffer& argument, const Buffer& result) {
    footprint_.reads_unless_it_is(span_of(argument), span_of(result));
  }

  // A result that the kernel updates in place, starting from the values of an argument of the same size.
  template <class Buffer>
  void update(const Buffer& argument, const Buffer& result) {
    read_for(argument, result), write(result);
    if (argument.untyped_data() != result.untyped_data() && result.size_bytes()) {
      copies_.push_back({result.untyped_data(), argument.untyped_data(), int64_t(result.size_bytes())});
    }
  }

  // Refuses buffers that would give wrong values, and gives each updated result its argument's.
  fpmix_error prepare(const fpmix_context& context) {
    if (footprint_.overlaps()) {
      return "XLA has put a result of an fpmix kernel over another of its buffers. Pass the call's arguments through "
             "jax.lax.optimization_barrier, or set XLA_FLAGS=--xla_gpu_enable_dynamic_slice_fusion=false";
    }
    for (const Copy& job : copies_) {
      if (fpmix_error error = copy(job.to, job.from, job.bytes, &context)) return error;
    }
    return nullptr;
  }

 private:
  struct Copy {
    void* to;
    const void* from;
    int64_t bytes;
  };

  Footprint footprint_;
  std::vector<Copy> copies_;
};

}  // namespace fpmix
