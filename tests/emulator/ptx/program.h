// A kernel, decoded from PTX into a form that a whole warp executes at once.
#ifndef TFBS_TESTS_EMULATOR_PTX_PROGRAM_H_
#define TFBS_TESTS_EMULATOR_PTX_PROGRAM_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace ptx {

struct Warp;
struct Instruction;

// A row of the register file holds 32 bits for each lane. Constants and special registers have rows
// too, so an instruction reads all its operands in one way.
struct Operand {
  uint32_t row = 0;
  bool is_wide = false;  // the next row holds the upper half of 64 bits
  int32_t offset = 0;    // of an address
};

// Where the lanes go after an instruction.
enum class Flow : uint8_t { kNext, kBranch, kBarrier, kExit };

// The lanes that must have reached an instruction before it is executed.
enum class Partners : uint8_t { kNone, kMemberMask, kLiveLanes, kWholeWarp };

using Execute = void (*)(Warp&, const Instruction&);

struct Definition {
  Execute execute = nullptr;
  Partners partners = Partners::kNone;
  Flow flow = Flow::kNext;
};

struct Instruction : Definition {
  std::vector<Operand> operands;  // as they are written, with those in braces spelled out
  std::optional<Operand> guard;
  bool guard_is_negated = false;
  bool touches_wgmma_registers = false;  // and is no wgmma itself
  int target = 0;                        // of a branch
  int line = 0;                          // in the module
  std::string_view opcode;
};

// The first rows of every register file.
enum SpecialRow : uint32_t { kThreadIndex, kBlockIndex, kBlockSize, kGridSize, kSpecialRows };

// From Ampere on, the system keeps the first kilobyte of a block's shared memory.
inline constexpr uint32_t kSharedBase = 1024;

inline constexpr unsigned kMaxThreads = 1024;  // in a block

struct Kernel {
  struct Parameter {
    size_t offset, bytes;
  };

  std::string name;
  std::vector<Parameter> parameters;
  size_t parameter_bytes = 0;
  unsigned max_threads = kMaxThreads;
  uint32_t rows = kSpecialRows;
  std::vector<std::pair<Operand, uint64_t>> constants;
  std::vector<Instruction> code;
  bool uses_wgmma = false;
};

// PTX that the interpreter does not know.
struct Refusal : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Gives nothing if the module has no kernel of that name, and may throw a Refusal. The module's
// text must outlive the kernel.
std::optional<Kernel> Decode(std::string_view module, const std::string& name);

}  // namespace ptx

#endif  // TFBS_TESTS_EMULATOR_PTX_PROGRAM_H_
