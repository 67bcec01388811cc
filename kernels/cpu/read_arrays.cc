// Reads a whole list of a framework's arrays through DLPack, which spares its Python several calls for each.
#include "fpmix/abi.h"

namespace fpmix {
namespace {

// The layout of DLTensor in DLPack 1.
struct Described {
  char* data;
  int32_t device_type, device_index, rank;
  uint8_t kind, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

enum Kind { kSigned = 0, kUnsigned = 1, kFloat = 2, kBrainFloat = 4, kE4M3 = 10 };

int64_t type_of(const Described& array) {
  switch (array.lanes == 1 ? array.kind << 8 | array.bits : 0) {
    case kFloat << 8 | 16: return FPMIX_F16;
    case kFloat << 8 | 32: return FPMIX_F32;
    case kFloat << 8 | 64: return FPMIX_F64;
    case kBrainFloat << 8 | 16: return FPMIX_BF16;
    case kE4M3 << 8 | 8: return FPMIX_E4M3;
    case kUnsigned << 8 | 8: return FPMIX_U8;
    case kSigned << 8 | 8: return FPMIX_I8;
    case kSigned << 8 | 16: return FPMIX_I16;
    case kSigned << 8 | 32: return FPMIX_I32;
    default: return FPMIX_NONE;
  }
}

// The number of values, or -1 if they do not lie in order.
int64_t contiguous_size(const Described& array) {
  int64_t size = 1;
  bool in_order = true;
  for (int axis = array.rank - 1; axis >= 0; --axis) {
    in_order &= !array.strides || array.shape[axis] == 1 || array.strides[axis] == size;
    size *= array.shape[axis];
  }
  return in_order || !size ? size : -1;
}

}  // namespace
}  // namespace fpmix

int fpmix_read_arrays(const fpmix_reader* reader, void* list, int64_t count, int64_t device_type, int64_t device_index,
                      int64_t* out) {
  using namespace fpmix;
  for (int64_t i = 0; i < count; ++i, out += 3) {
    Described array;
    void* item = reader->item(list, i);
    if (!item || reader->describe(item, &array)) return 0;
    const int64_t size = contiguous_size(array), type = type_of(array);
    if (array.device_type != device_type || array.device_index != device_index) return 0;
    if (size < 0 || type == FPMIX_NONE || (size && !array.data)) return 0;
    out[0] = reinterpret_cast<intptr_t>(array.data) + array.byte_offset, out[1] = size, out[2] = type;
  }
  return 1;
}
