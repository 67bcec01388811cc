#include "fpmix/overlap.h"

#include <new>

#include "fpmix/shapes.h"

int fpmix_unscale_overlaps(const fpmix_unscale_item* items, int64_t count) try {
  using namespace fpmix;
  Footprint footprint;
  for (int64_t i = 0; i < count; ++i) {
    const fpmix_unscale_item& item = items[i];
    const Span out(item.out, item.size * bytes_of(item.out_type));
    footprint.writes(out);
    footprint.reads_unless_it_is({item.grad, item.size * bytes_of(item.grad_type)}, out);
    footprint.reads_unless_it_is({item.add_to, item.size * bytes_of(item.add_type)}, out);
  }
  return footprint.overlaps();
} catch (const std::bad_alloc&) {
  return 1;
}
