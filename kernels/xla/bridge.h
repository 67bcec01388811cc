// XLA's types, as the C ABI wants them.
#pragma once

#include "fpmix/abi.h"
#include "xla/ffi/api/ffi.h"

namespace fpmix {

namespace ffi = xla::ffi;

#define FPMIX_XLA_HANDLER(symbol, function, ...)                        \
  extern "C" FPMIX_EXPORT XLA_FFI_Error* symbol(XLA_FFI_CallFrame*); \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(symbol, function, __VA_ARGS__)

inline ffi::Error status(fpmix_error error) {
  return error ? ffi::Error::InvalidArgument(error) : ffi::Error::Success();
}

inline fpmix_threads borrow(ffi::ThreadPool& pool) {
  const auto submit = [](void* pool, void (*task)(void*), void* argument) {
    static_cast<ffi::ThreadPool*>(pool)->Schedule([=] { task(argument); });
  };
  return {pool.num_threads(), submit, &pool, nullptr};
}

// An unknown type gives a code that every kernel refuses.
inline int64_t type_of(const ffi::AnyBuffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::F32: return FPMIX_F32;
    case ffi::F64: return FPMIX_F64;
    case ffi::F16: return FPMIX_F16;
    case ffi::BF16: return FPMIX_BF16;
    case ffi::F8E4M3FN: return FPMIX_E4M3;
    case ffi::F8E5M2: return FPMIX_E5M2;
    case ffi::U8: return FPMIX_U8;
    case ffi::S16: return FPMIX_I16;
    default: return -1;
  }
}

inline int64_t size_of(const ffi::AnyBuffer& buffer) { return buffer.element_count(); }

}  // namespace fpmix
