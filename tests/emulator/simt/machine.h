// Runs CUDA kernels that were compiled for the host, with one fiber for each thread. A warp runs
// as far ahead of the others as its barriers let it, so a missing one gives a wrong result in at
// least one of the two orders.
#ifndef TFBS_TESTS_EMULATOR_SIMT_MACHINE_H_
#define TFBS_TESTS_EMULATOR_SIMT_MACHINE_H_

#include <cstddef>
#include <cstdint>

namespace simt {

inline constexpr int kWarp = 32;
inline constexpr int kWarpgroup = 128;
inline constexpr int kMaxThreads = 1024;
inline constexpr uint32_t kEveryLane = 0xFFFFFFFF;

// Defining one registers it.
struct Kernel {
  Kernel(const char* name, int max_threads, void (*body)(const void* parameters));
  static const Kernel* Find(const char* name);

  const char* name;
  int max_threads;
  void (*body)(const void*);
};

struct Launch {
  const Kernel* kernel;
  const void* parameters;
  unsigned blocks, threads;
  size_t shared_bytes;
  int chip;      // such as 86
  bool reverse;  // the order of blocks, warps and lanes
};

// Returns null, or what went wrong. One launch may run at a time.
const char* Run(const Launch& launch);

// The rest is for the threads of a kernel.

struct Index {
  unsigned x, y, z;
};
struct Current {
  Index thread, block, threads, blocks;
  int chip;
  char* shared;
  size_t shared_bytes;
};
extern Current current;

// Ends the launch.
[[noreturn]] void Fault(const char* format, ...) __attribute__((format(printf, 1, 2)));

void Barrier();

// An instruction that `size` adjacent threads issue together, or those that `mask` picks from a
// warp. Each brings its operands, and `execute` runs once, with null for a thread that is left out.
using Execute = void (*)(void* const* operands);
void Converge(Execute execute, void* operands, int size, uint32_t mask);

template <class Operands, void (*kExecute)(Operands* const*)>
void Together(Operands operands, int size = kWarp, uint32_t mask = kEveryLane) {
  Converge([](void* const* all) { kExecute(reinterpret_cast<Operands* const*>(all)); }, &operands,
           size, mask);
}

// Work of one thread that takes effect only when the thread waits for its group.
struct Deferred {
  void (*apply)(const Deferred&);
  void* target;
  const void* source;
};
void Defer(const Deferred& work);
void CommitGroup();
void WaitForGroups(int pending);

// Likewise for wgmma, in groups of its own. The registers hold NaN until the wait, and their values
// are meanwhile in what this gives.
float* HoldBack(float* registers, int count);
void CommitHeld();
void WaitForHeld(int pending);

}  // namespace simt

#endif  // TFBS_TESTS_EMULATOR_SIMT_MACHINE_H_
