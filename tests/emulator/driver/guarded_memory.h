#ifndef TFBS_TESTS_EMULATOR_DRIVER_GUARDED_MEMORY_H_
#define TFBS_TESTS_EMULATOR_DRIVER_GUARDED_MEMORY_H_

#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <new>

#include "tests/emulator/ptx/lanes.h"

namespace stand_in {

// Memory between two unreadable ranges. It ends as near to the second as its alignment allows.
class GuardedMemory {
 public:
  GuardedMemory(size_t size, size_t alignment)
      : size_(size), usable_((size + kGuard - 1) / kGuard * kGuard) {
    void* range = mmap(nullptr, usable_ + 2 * kGuard, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (range == MAP_FAILED) throw std::bad_alloc();
    begin_ = static_cast<unsigned char*>(range) + kGuard;
    if (mprotect(begin_, usable_, PROT_READ | PROT_WRITE)) throw std::bad_alloc();
    data_ = begin_ + (usable_ - size) / alignment * alignment;
  }
  GuardedMemory(const GuardedMemory&) = delete;
  ~GuardedMemory() { munmap(begin_ - kGuard, usable_ + 2 * kGuard); }

  unsigned char* data() const { return data_; }

  // The margins are what lies outside the memory and would not fault: a little on either side.
  void Poison() const { std::fill(margin(), begin_ + usable_, ptx::kPoison); }
  bool MarginsHoldPoison() const {
    const auto intact = [](unsigned char byte) { return byte == ptx::kPoison; };
    return std::all_of(margin(), data_, intact) &&
           std::all_of(data_ + size_, begin_ + usable_, intact);
  }

 private:
  static constexpr size_t kGuard = 65536;  // a multiple of every page size

  unsigned char* margin() const { return std::max(begin_, data_ - 256); }

  size_t size_, usable_;
  unsigned char *begin_, *data_;
};

}  // namespace stand_in

#endif  // TFBS_TESTS_EMULATOR_DRIVER_GUARDED_MEMORY_H_
