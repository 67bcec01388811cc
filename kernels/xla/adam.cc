// The XLA FFI handler for Adam.
#include <vector>

#include "buffers.h"
#include "fpmix/adam.h"
#include "fpmix/checks.h"

namespace fpmix {
namespace {

using Scalar = ffi::BufferR0<ffi::F32>;
using Integer = ffi::BufferR0<ffi::S32>;

// `layout` has four numbers for each parameter: rows, columns, flags and index. `inputs` holds the
// gradients, then what `state` takes over: each parameter's weight, v and m, and any scales of m and v.
ffi::Error adam(Site site, Workspace workspace, ffi::Span<const int64_t> layout, ffi::BufferR1<ffi::F32> settings,
                Integer steps_taken, Scalar scale, Scalar factor, ffi::BufferR0<ffi::PRED> found_inf, Integer seed,
                ffi::BufferR1<ffi::S32> firsts, ffi::RemainingArgs inputs, ffi::RemainingRets state) {
  std::vector<fpmix_adam_item> items(layout.size() / 4);
  bool fits = settings.element_count() == FPMIX_SETTINGS && inputs.size() == items.size() + state.size();
  fits = fits && firsts.element_count() == items.size();
  Buffers buffers;
  buffers.read(settings, steps_taken, scale, factor, found_inf, seed, firsts);
  size_t taken = 0;
  // The next array of the state, which must have this many elements, and this many bytes in each if `bytes`.
  const auto next = [&](int64_t size, int64_t bytes, int64_t* type = nullptr) -> void* {
    if (!(fits = fits && taken < state.size())) return nullptr;
    const ffi::AnyBuffer buffer = *state.get<ffi::AnyBuffer>(taken).value();
    const ffi::AnyBuffer before = inputs.get<ffi::AnyBuffer>(items.size() + taken).value();
    fits = size_of(buffer) == size && (!bytes || int64_t(buffer.size_bytes()) == size * bytes) &&
           before.size_bytes() == buffer.size_bytes();
    buffers.update(before, buffer);
    ++taken;
    if (type) *type = type_of(buffer);
    return buffer.untyped_data();
  };
  for (size_t i = 0; i < items.size() && fits; ++i) {
    fpmix_adam_item& item = items[i];
    item.rows = layout[4 * i], item.columns = layout[4 * i + 1], item.flags = layout[4 * i + 2], item.index = layout[4 * i + 3];
    item.settings = settings.typed_data(), item.steps_taken = steps_taken.typed_data(), item.first = firsts.typed_data() + i;
    const int64_t size = item.rows * item.columns, blocks = item.rows * divide_up(item.columns, kAdamBlock);
    const ffi::AnyBuffer grad = inputs.get<ffi::AnyBuffer>(i).value();
    item.grad = grad.untyped_data(), item.grad_type = type_of(grad);
    fits = size_of(grad) == size;
    item.weight = next(size, 0, &item.weight_type);
    // A gradient may be the weight itself, as that of half its square is.
    const bool is_weight = fits && span_of(grad) == span_of(inputs.get<ffi::AnyBuffer>(items.size() + taken - 1).value());
    if (!is_weight) buffers.read(grad);
    item.v = next(size, 0, &item.v_type);
    item.m = next(size, item.v_type == FPMIX_F32 ? 4 : 1);
    if (item.v_type != FPMIX_F32) {
      item.m_scale = static_cast<float*>(next(blocks, 4));
      item.v_scale = static_cast<float*>(next(blocks, 4));
    }
  }
  if (!fits) return status("adam: the buffers do not match the layout");
  const fpmix_context context = site.context(workspace);
  if (fpmix_error error = buffers.prepare(context)) return status(error);
  return status(fpmix_adam(items.data(), items.size(), scale.typed_data(), factor.typed_data(),
                           static_cast<const uint8_t*>(found_inf.untyped_data()), seed.typed_data(), &context));
}

}  // namespace

FPMIX_XLA_HANDLER(fpmix_xla_adam, adam,
                  bind().Attr<ffi::Span<const int64_t>>("layout")
                      .Arg<ffi::BufferR1<ffi::F32>>().Arg<Integer>().Arg<Scalar>().Arg<Scalar>()
                      .Arg<ffi::BufferR0<ffi::PRED>>().Arg<Integer>().Arg<ffi::BufferR1<ffi::S32>>()
                      .RemainingArgs().RemainingRets());

}  // namespace fpmix
