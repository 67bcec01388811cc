// Runs a block's threads as fibers, and tells the sanitizers of each switch. It is not instrumented itself.
//
// To ThreadSanitizer each fiber is a thread, ordered only by barriers and by the ends of blocks. So
// it finds races within a block, but not between blocks.
#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "cuda_runtime.h"
#include "float_mode.h"

extern "C" {
#define WEAK __attribute__((weak, visibility("default")))
WEAK void __sanitizer_start_switch_fiber(void** fake_stack, const void* bottom, size_t size);
WEAK void __sanitizer_finish_switch_fiber(void* fake_stack, const void** bottom, size_t* size);
WEAK void* __tsan_create_fiber(unsigned flags);
WEAK void* __tsan_get_current_fiber();
WEAK void __tsan_switch_to_fiber(void* fiber, unsigned flags);
WEAK void __tsan_acquire(void* address);
WEAK void __tsan_release(void* address);

// Pushes the registers that a call preserves, stores the stack pointer, and pops those of another stack.
void shim_switch(void** save, void* load);
}
asm(R"(
.text
.type shim_switch, @function
shim_switch:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi); mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

namespace shim {
namespace {

constexpr unsigned kMostThreads = 256, kStack = 64 << 10, kNoOrdering = 1;

struct Fiber {
  void *stack_pointer, *for_tsan;
  const void* bottom;
  size_t size;
  unsigned shuffles;
  bool done;
};

struct Barrier {
  unsigned arrived, generation;
  char ordering[2];  // in turn: a quick thread's next arrival must not order a slow one's departure
};

Fiber fibers[kMostThreads], host;
Barrier barriers[1 + kMostThreads / 32];
uint64_t offered[2][kMostThreads];
unsigned current, block, thread_count;
bool progressed;
char block_started, block_ended;
const std::function<void()>* body;
// Lets a test see that ThreadSanitizer would notice missing barriers.
const bool barriers_order = !std::getenv("SHIM_WITHOUT_BARRIERS");

void acquire(void* address) {
  if (__tsan_acquire) __tsan_acquire(address);
}
void release(void* address) {
  if (__tsan_release) __tsan_release(address);
}

void arrive(void* fake_stack, bool from_host) {
  if (__sanitizer_finish_switch_fiber) {
    __sanitizer_finish_switch_fiber(fake_stack, from_host ? &host.bottom : nullptr, from_host ? &host.size : nullptr);
  }
}

void switch_to(Fiber& from, Fiber& to) {
  void* fake_stack = nullptr;
  if (__sanitizer_start_switch_fiber) __sanitizer_start_switch_fiber(&fake_stack, to.bottom, to.size);
  if (__tsan_switch_to_fiber) __tsan_switch_to_fiber(to.for_tsan, kNoOrdering);
  shim_switch(&from.stack_pointer, to.stack_pointer);
  arrive(fake_stack, &to == &host);
}

[[noreturn]] void fiber_main() {
  for (arrive(nullptr, true);; switch_to(fibers[current], host)) {
    acquire(&block_started);
    (*body)();
    release(&block_ended);
    fibers[current].done = progressed = true;
  }
}

void create(Fiber& fiber) {
  char* stack = static_cast<char*>(std::aligned_alloc(16, kStack));
  void** top = reinterpret_cast<void**>(stack + kStack);
  top[-1] = nullptr, top[-2] = reinterpret_cast<void*>(fiber_main);
  fiber = {top - 8, __tsan_create_fiber ? __tsan_create_fiber(0) : nullptr, stack, kStack, 0, false};
}

}  // namespace

int architecture;
dim3 thread_index() { return current; }
dim3 block_index() { return block; }

void run(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
  static std::mutex one_at_a_time;
  const std::lock_guard<std::mutex> lock(one_at_a_time);
  const fpmix::FloatMode mode;
  if (__tsan_get_current_fiber) host.for_tsan = __tsan_get_current_fiber();
  const char* chosen = std::getenv("SHIM_ARCHITECTURE");
  architecture = chosen ? std::atoi(chosen) : 900;
  body = &kernel, thread_count = threads;
  for (block = 0; block < blocks; ++block) {
    for (unsigned i = 0; i < threads; ++i) {
      if (!fibers[i].bottom) create(fibers[i]);
      fibers[i].done = false, fibers[i].shuffles = 0;
    }
    release(&block_started);
    for (unsigned left = threads; left;) {
      progressed = false;
      // In alternate directions, so that a missing barrier also shows as a wrong result.
      for (unsigned i = 0; i < threads; ++i) {
        current = block % 2 ? i : threads - 1 - i;
        if (!fibers[current].done) switch_to(host, fibers[current]), left -= fibers[current].done;
      }
      if (!progressed) std::puts("some threads wait at a barrier that the others never reach"), std::abort();
    }
    acquire(&block_ended);
  }
}

void meet(unsigned width, bool orders) {
  Barrier& barrier = barriers[width ? 1 + current / 32 : 0];
  const unsigned generation = barrier.generation;
  if (orders && barriers_order) release(barrier.ordering + generation % 2);
  progressed = true;
  if (++barrier.arrived == (width ? width : thread_count)) barrier.arrived = 0, ++barrier.generation;
  while (barrier.generation == generation) switch_to(fibers[current], host);
  if (orders && barriers_order) acquire(barrier.ordering + generation % 2);
}

uint64_t exchange(uint64_t value, unsigned lane_mask) {
  uint64_t* values = offered[fibers[current].shuffles++ % 2];
  values[current] = value;
  meet(32, false);
  return values[current ^ lane_mask];
}

}  // namespace shim
