#include "tests/emulator/ptx/access.h"

#include <cstdio>

#include "tests/emulator/ptx/traffic.h"
#include "tests/emulator/ptx/warp.h"

namespace ptx {
namespace {

[[noreturn]] void FailAt(int lane, const char* what, uintptr_t address, const char* where) {
  char text[96];
  std::snprintf(text, sizeof(text), "%s address %#zx in %s", what, size_t{address}, where);
  throw Fault(lane, text);
}

// The access's lanes that reach outside an allocation.
LaneMask Outside(const Access& access, const Allocation& allocation) {
  if (allocation.bytes < access.bytes) return access.lanes;
  const uintptr_t last = allocation.bytes - access.bytes;
  return access.lanes &
         LanesWhere([&](int lane) { return access.addresses[lane] - allocation.begin > last; });
}

void LocateGlobal(const Warp& warp, Operand address, Access& access) {
  for (int lane = 0; lane < kWarp; ++lane) {
    access.addresses[lane] = warp.Read<uint64_t>(address, lane) + address.offset;
  }
  // As a rule all the lanes are in one allocation, and this takes one round.
  for (LaneMask left = access.lanes; left;) {
    const int lane = FirstLane(left);
    left &= Outside(access, warp.block->launch.find_allocation(access.addresses[lane]));
    if (Has(left, lane)) FailAt(lane, "illegal", access.addresses[lane], "global memory");
  }
}

// Shared memory and the parameters have addresses of 32 bits, which start at `base`.
void LocateInWindow(const Warp& warp, Operand address, const Allocation& window, uint32_t base,
                    const char* name, Access& access) {
  for (int lane = 0; lane < kWarp; ++lane) {
    const uint32_t offset = warp.Read<uint32_t>(address, lane) + address.offset - base;
    access.addresses[lane] = window.begin + offset;
  }
  if (const LaneMask outside = Outside(access, window)) {
    const int lane = FirstLane(outside);
    FailAt(lane, "illegal", access.addresses[lane] - window.begin, name);
  }
}

}  // namespace

Access Locate(Warp& warp, const Instruction& instruction, Operand address, Space space,
              Direction direction, uint32_t bytes, LaneMask lanes) {
  Access access;
  access.space = space, access.direction = direction, access.bytes = bytes, access.lanes = lanes;
  const Block& block = *warp.block;
  const char* const name = space == Space::kGlobal   ? "global memory"
                           : space == Space::kShared ? "shared memory"
                                                     : "the parameters";
  if (space == Space::kGlobal) {
    LocateGlobal(warp, address, access);
  } else if (space == Space::kShared) {
    LocateInWindow(warp, address, block.shared.allocation(), kSharedBase, name, access);
  } else {
    LocateInWindow(warp, address, block.parameters.allocation(), 0, name, access);
  }
  const LaneMask misaligned = lanes & LanesWhere([&](int lane) {
                                return (uint32_t(access.addresses[lane]) & (bytes - 1)) != 0;
                              });
  if (misaligned) {
    FailAt(FirstLane(misaligned), "misaligned", access.addresses[FirstLane(misaligned)], name);
  }
  if (block.launch.traffic && space != Space::kParameter) {
    block.launch.traffic->Count(*block.launch.kernel, instruction, access);
  }
  return access;
}

}  // namespace ptx
