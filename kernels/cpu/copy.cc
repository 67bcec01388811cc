#include "fpmix/copy.h"

#include <cstring>

fpmix_error fpmix::copy(void* to, const void* from, int64_t bytes, const fpmix_context*) {
  std::memcpy(to, from, bytes);
  return nullptr;
}
