// XLA FFI handlers for FP8.
#include "bridge.h"
#include "fpmix/checks.h"

namespace fpmix {
namespace {

using Scales = ffi::Buffer<ffi::F32>;
using Tile = ffi::Span<const int64_t>;

// A mismatch of buffers gives a format that every kernel refuses.
fpmix_qtensor as_qtensor(const ffi::AnyBuffer& data, const Scales& scale, Tile tile) {
  fpmix_qtensor q{static_cast<uint8_t*>(data.untyped_data()), scale.typed_data(), type_of(data), 1, 1, 1, 0, 0};
  for (int64_t size : data.dimensions()) q.batch *= q.rows, q.rows = q.columns, q.columns = size;
  if (tile.size() == 2) q.tile_rows = tile[0], q.tile_columns = tile[1];
  if (tile.size() != 2 || validate(q) || scale_count(q) != int64_t(scale.element_count())) q.format = -1;
  return q;
}

// `given` holds the scales or nothing. `results` holds data and scales: straight, transposed, or both in turn.
ffi::Error quantize(Site site, Workspace workspace, Tile tile, bool straight, bool transposed, ffi::AnyBuffer x,
                    ffi::RemainingArgs given, ffi::RemainingRets results) {
  if (results.size() != size_t(2 * (straight + transposed))) return status("quantize: wrong number of buffers");
  fpmix_qtensor outputs[2] = {};
  for (size_t i = 0; i < results.size(); i += 2) {
    auto scale = results.get<Scales>(i + 1);
    if (scale.has_error()) return scale.error();
    const ffi::AnyBuffer data = *results.get<ffi::AnyBuffer>(i).value();
    if (size_of(data) != size_of(x)) return status("quantize: an output differs in size");
    outputs[i / 2] = as_qtensor(data, **scale, tile);
  }
  const float* scales = nullptr;
  if (!given.empty()) {
    const auto buffer = given.get<Scales>(0);
    if (buffer.has_error()) return buffer.error();
    if (int64_t(buffer->element_count()) != scale_count(outputs[0])) return status("quantize: wrong number of scales");
    scales = buffer->typed_data();
  }
  const fpmix_context context = site.context(workspace);
  return status(fpmix_quantize(x.untyped_data(), type_of(x), scales, straight ? outputs : nullptr,
                               transposed ? outputs + straight : nullptr, &context));
}

ffi::Error dequantize(Site site, Workspace workspace, Tile tile, ffi::AnyBuffer data, Scales scale,
                      ffi::Result<ffi::AnyBuffer> out) {
  if (size_of(*out) != size_of(data)) return status("dequantize: the output differs in size");
  const fpmix_qtensor q = as_qtensor(data, scale, tile);
  const fpmix_context context = site.context(workspace);
  return status(fpmix_dequantize(&q, out->untyped_data(), type_of(*out), &context));
}

ffi::Error matmul_nt(Site site, Workspace workspace, Tile a_tile, Tile b_tile, ffi::AnyBuffer a_data, Scales a_scale,
                     ffi::AnyBuffer b_data, Scales b_scale, ffi::Result<ffi::AnyBuffer> out) {
  const fpmix_qtensor a = as_qtensor(a_data, a_scale, a_tile), b = as_qtensor(b_data, b_scale, b_tile);
  if (size_of(*out) != a.rows * b.rows) return status("matmul_nt: the output differs in size");
  const fpmix_context context = site.context(workspace);
  return status(fpmix_matmul_nt(&a, &b, out->untyped_data(), type_of(*out), &context));
}

}  // namespace

FPMIX_XLA_HANDLER(fpmix_xla_quantize, quantize,
                  bind().Attr<Tile>("tile").Attr<bool>("straight")
                      .Attr<bool>("transposed").Arg<ffi::AnyBuffer>().RemainingArgs().RemainingRets());

FPMIX_XLA_HANDLER(fpmix_xla_dequantize, dequantize,
                  bind().Attr<Tile>("tile")
                      .Arg<ffi::AnyBuffer>().Arg<Scales>().Ret<ffi::AnyBuffer>());

FPMIX_XLA_HANDLER(fpmix_xla_matmul_nt, matmul_nt,
                  bind().Attr<Tile>("a_tile").Attr<Tile>("b_tile")
                      .Arg<ffi::AnyBuffer>().Arg<Scales>().Arg<ffi::AnyBuffer>().Arg<Scales>()
                      .Ret<ffi::AnyBuffer>());

}  // namespace fpmix
