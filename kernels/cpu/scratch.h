// Uninitialised, cache-aligned memory for each worker of a parallel_for.
#pragma once

#include <memory>

#include "fpmix/shapes.h"

namespace fpmix {

template <class T>
class Scratch {
 public:
  Scratch(int64_t workers, int64_t count)
      : stride_(round_up(count * sizeof(T), kLine)), bytes_(new char[workers * stride_ + kLine]) {}

  T* of(int64_t worker) const {
    char* start = bytes_.get() + -reinterpret_cast<uintptr_t>(bytes_.get()) % kLine;
    return reinterpret_cast<T*>(start + worker * stride_);
  }

 private:
  static constexpr int64_t kLine = 64;
  const int64_t stride_;
  const std::unique_ptr<char[]> bytes_;
};

}  // namespace fpmix
