// The floating-point mode that every kernel runs in.
#pragma once

#include <stdint.h>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace fpmix {

// Flushes subnormals and rounds to nearest on this thread, until it goes out of scope. XLA's
// threads flush and torch's do not, so a kernel that took the caller's mode would break parity.
class FloatMode {
 public:
  FloatMode() : FloatMode(kKernelMode) {}
  ~FloatMode() {
    write(saved_);
    current_ = outer_;
  }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

  // The mode that the kernel was called in. A new thread inherits its parent's mode for good, so
  // a framework's threads must be started in this one.
  static FloatMode of_caller() {
    const FloatMode* outermost = current_;
    while (outermost && outermost->outer_) outermost = outermost->outer_;
    return FloatMode(outermost ? outermost->saved_ : read());
  }

 private:
  explicit FloatMode(uint64_t mode) : saved_(read()), outer_(current_) {
    write(mode);
    current_ = this;
  }

#if defined(__x86_64__)
  static constexpr uint64_t kKernelMode = 0x9fc0;  // FTZ, DAZ, exceptions masked
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t mode) {
    const uint32_t word = uint32_t(mode);
    asm volatile("ldmxcsr %0" : : "m"(word) : "memory");
  }
#elif defined(__aarch64__)
  static constexpr uint64_t kKernelMode = 1u << 24;  // FZ
  static uint64_t read() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
#error "fpmix's native kernels support x86-64 and 64-bit Arm"
#endif
  static inline thread_local const FloatMode* current_ = nullptr;
  const uint64_t saved_;
  const FloatMode* const outer_;
};

}  // namespace fpmix
