// The host's side of every kernel: choosing the device, and launching over a table of items.
#pragma once

#include <cuda_runtime.h>

#include "fpmix/checks.h"

namespace fpmix {

constexpr int kThreads = 256;

// Queues work on the caller's stream, with its device current. It remembers the first failure.
class Queue {
 public:
  explicit Queue(const fpmix_context* context) {
    if (!context) {
      error_ = "a CUDA kernel needs a context";
      return;
    }
    stream_ = static_cast<cudaStream_t>(context->stream);
    device_ = int(context->device);
    // Set even if it is the same: this thread may have no current context yet.
    if (check(cudaGetDevice(&previous_))) check(cudaSetDevice(device_));
  }
  ~Queue() {
    if (previous_ >= 0 && previous_ != device_) cudaSetDevice(previous_);
  }
  Queue(const Queue&) = delete;

  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), int64_t blocks, const Arguments&... arguments) {
    if (blocks > INT32_MAX) fail("the tensor is too large for one launch");
    if (error_ || blocks == 0) return;
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(unsigned(blocks)), config.blockDim = dim3(kThreads), config.stream = stream_;
    check(cudaLaunchKernelEx(&config, kernel, arguments...));
  }

  void clear(void* data, int64_t bytes) {
    if (!error_ && bytes) check(cudaMemsetAsync(data, 0, bytes, stream_));
  }

  void copy(void* to, const void* from, int64_t bytes) {
    if (!error_ && bytes) check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream_));
  }

  void fail(fpmix_error error) { error_ = error_ ? error_ : error; }
  fpmix_error error() const { return error_; }

 private:
  bool check(cudaError_t status) {
    if (status != cudaSuccess) fail(cudaGetErrorString(status));
    return status == cudaSuccess;
  }

  cudaStream_t stream_ = nullptr;
  int device_ = 0, previous_ = -1;
  fpmix_error error_ = nullptr;
};

// Items and their chunks, passed by value so that a captured graph holds its own copy.
template <class Item>
struct Table {
  static constexpr int kMost = 3840 / (sizeof(Item) + 8);  // a kernel takes 4 KiB of arguments

  // The item that holds `chunk`, which becomes that item's own chunk number.
  __device__ const Item& find(int64_t& chunk) const {
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = (low + high) / 2;
      if (starts[middle] <= chunk) low = middle;
      else high = middle;
    }
    chunk -= starts[low];
    return items[low];
  }

  __host__ __device__ int64_t chunks() const { return starts[count]; }

  Item items[kMost];
  int64_t starts[kMost + 1];
  int count;
};

// Makes an Item of each of `items`, and calls launch(table) until every one with any chunks has been in a table.
template <class Item, class Source, class Chunks, class Launch>
void in_tables(const Source* items, int64_t count, Chunks chunks_of, Launch launch) {
  Table<Item> table = {};
  for (int64_t i = 0; i < count; ++i) {
    Item item(items[i]);
    if (const int64_t chunks = chunks_of(item)) {
      table.items[table.count] = item;
      table.starts[table.count + 1] = table.starts[table.count] + chunks;
      ++table.count;
    }
    if (table.count == Table<Item>::kMost || (table.count && i == count - 1)) {
      launch(table);
      table.count = 0;
    }
  }
}

}  // namespace fpmix
