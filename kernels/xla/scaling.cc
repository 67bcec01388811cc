// XLA FFI handler for unscaling.
#include <vector>

#include "buffers.h"

namespace fpmix {
namespace {

using Scalar = ffi::BufferR0<ffi::F32>;
using Flag = ffi::BufferR0<ffi::PRED>;

// `inputs` holds `count` gradients, then as many addends or none. `outputs` holds as many or none.
ffi::Error unscale(Site site, Workspace workspace, int64_t count, Scalar scale, Scalar add_scale,
                   ffi::RemainingArgs inputs, ffi::Result<Flag> found_inf, ffi::Result<Scalar> norm,
                   ffi::RemainingRets outputs) {
  const size_t n = count;
  const bool adds = inputs.size() != n, writes = !outputs.empty();
  if (count < 0 || (adds && inputs.size() != 2 * n) || (writes && outputs.size() != n)) {
    return status("unscale: wrong number of buffers");
  }
  Buffers buffers;
  buffers.read(scale, add_scale), buffers.write(*found_inf, *norm);
  std::vector<fpmix_unscale_item> items(n);
  for (size_t i = 0; i < n; ++i) {
    fpmix_unscale_item& item = items[i];
    const ffi::AnyBuffer grad = inputs.get<ffi::AnyBuffer>(i).value();
    item = {grad.untyped_data(), nullptr, nullptr, size_of(grad), type_of(grad), FPMIX_NONE, FPMIX_NONE};
    if (adds) {
      const ffi::AnyBuffer add_to = inputs.get<ffi::AnyBuffer>(n + i).value();
      if (size_of(add_to) != item.size) return status("unscale: add_to differs in size");
      item.add_to = add_to.untyped_data();
      item.add_type = type_of(add_to);
    }
    if (writes) {
      const ffi::AnyBuffer out = *outputs.get<ffi::AnyBuffer>(i).value();
      if (size_of(out) != item.size) return status("unscale: an output differs in size");
      item.out = out.untyped_data();
      item.out_type = type_of(out);
      buffers.write(out);
    }
    for (size_t term = i; term < inputs.size(); term += n) {
      const ffi::AnyBuffer input = inputs.get<ffi::AnyBuffer>(term).value();
      if (writes) buffers.read_for(input, *outputs.get<ffi::AnyBuffer>(i).value());
      else buffers.read(input);
    }
  }
  const fpmix_context context = site.context(workspace);
  if (fpmix_error error = buffers.prepare(context)) return status(error);
  return status(fpmix_unscale(items.data(), count, scale.typed_data(), add_scale.typed_data(),
                              static_cast<uint8_t*>(found_inf->untyped_data()), norm->typed_data(), &context));
}

}  // namespace

FPMIX_XLA_HANDLER(fpmix_xla_unscale, unscale,
                  bind().Attr<int64_t>("count")
                      .Arg<Scalar>().Arg<Scalar>().RemainingArgs()
                      .Ret<Flag>().Ret<Scalar>().RemainingRets());

}  // namespace fpmix
