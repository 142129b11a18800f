// Counts what decides a kernel's speed and needs no clock: the 32-byte sectors of global memory
// that each instruction of a warp touches, and its bank conflicts in shared memory. No cache is
// modelled.
#ifndef TFBS_TESTS_EMULATOR_PTX_TRAFFIC_H_
#define TFBS_TESTS_EMULATOR_PTX_TRAFFIC_H_

#include <map>
#include <string>
#include <tuple>

#include "tests/emulator/ptx/access.h"

namespace ptx {

class Traffic {
 public:
  void Count(const Kernel& kernel, const Instruction& instruction, const Access& access);

  // A line for each instruction and kind of access: the kernel, the line in its module, the opcode,
  // load, store or shared, and what it needed and used. Global memory needs the distinct bytes that
  // the lanes name, and uses the bytes of their sectors. Shared memory needs the passes through
  // its banks that there would be without conflicts, and uses those that there are.
  std::string Report() const;

 private:
  struct Totals {
    int64_t needed = 0, used = 0;
  };

  std::map<std::tuple<const Kernel*, const Instruction*, std::string_view>, Totals> totals_;
};

}  // namespace ptx

#endif  // TFBS_TESTS_EMULATOR_PTX_TRAFFIC_H_
