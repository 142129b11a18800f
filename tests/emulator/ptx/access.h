// One instruction's access to memory, by the lanes of a warp.
#ifndef TFBS_TESTS_EMULATOR_PTX_ACCESS_H_
#define TFBS_TESTS_EMULATOR_PTX_ACCESS_H_

#include "tests/emulator/ptx/lanes.h"
#include "tests/emulator/ptx/program.h"

namespace ptx {

enum class Space { kGlobal, kShared, kParameter };
enum class Direction { kLoad, kStore };

struct Access {
  Space space;
  Direction direction;
  uint32_t bytes;  // for each lane: a power of two, up to 16
  LaneMask lanes;
  Lanes<uintptr_t> addresses;  // the host's

  char* At(int lane) const { return reinterpret_cast<char*>(addresses[lane]); }
};

// Finds the memory that an operand points at, and counts the access. It is a fault if a lane's
// address is misaligned or out of bounds.
Access Locate(Warp& warp, const Instruction& instruction, Operand address, Space space,
              Direction direction, uint32_t bytes, LaneMask lanes);

}  // namespace ptx

#endif  // TFBS_TESTS_EMULATOR_PTX_ACCESS_H_
