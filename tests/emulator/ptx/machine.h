// Runs a kernel's PTX. Blocks run one after another. A warp runs as far ahead of the others as its
// barriers let it, so a missing one gives a wrong result in at least one of the two orders.
#ifndef TFBS_TESTS_EMULATOR_PTX_MACHINE_H_
#define TFBS_TESTS_EMULATOR_PTX_MACHINE_H_

#include <cstddef>
#include <cstdint>
#include <string>

#include "tests/emulator/ptx/program.h"

namespace ptx {

class Traffic;

struct Allocation {
  uintptr_t begin = 0;
  size_t bytes = 0;
};

struct Launch {
  const Kernel* kernel;
  void* const* arguments;
  unsigned blocks, threads;
  size_t shared_bytes;
  bool reverse;  // the order of blocks and warps
  // Global memory is the host's. This gives the last allocation that starts at or before an
  // address.
  Allocation (*find_allocation)(uintptr_t address);
  Traffic* traffic;  // null unless accesses are to be counted
};

// Returns what went wrong, or an empty string. One launch may run at a time.
std::string Run(const Launch& launch);

}  // namespace ptx

#endif  // TFBS_TESTS_EMULATOR_PTX_MACHINE_H_
