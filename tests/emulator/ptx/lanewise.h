// Makes an instruction of a function on scalars. Its first operand takes the result, and the others
// give the arguments. The function also runs on what inactive lanes hold, so it must never trap.
#ifndef TFBS_TESTS_EMULATOR_PTX_LANEWISE_H_
#define TFBS_TESTS_EMULATOR_PTX_LANEWISE_H_

#include <utility>

#include "tests/emulator/ptx/instruction_set.h"
#include "tests/emulator/ptx/warp.h"

namespace ptx {

template <auto kFunction, class = decltype(kFunction)>
struct Lanewise;

template <auto kFunction, class Result, class... Arguments>
struct Lanewise<kFunction, Result (*)(Arguments...)> {
  static constexpr size_t kOperands = 1 + sizeof...(Arguments);

  static void Execute(Warp& warp, const Instruction& instruction) {
    Apply(warp, instruction.operands.data(), std::index_sequence_for<Arguments...>());
  }

  template <size_t... kIndex>
  static void Apply(Warp& warp, const Operand* operands, std::index_sequence<kIndex...>) {
    warp.Write(operands[0], [&](int lane) {
      return kFunction(warp.Read<Arguments>(operands[1 + kIndex], lane)...);
    });
  }
};

template <auto kFunction>
void DefineLanewise(InstructionSet& set, const std::string& pattern) {
  set.Define(pattern, Lanewise<kFunction>::kOperands, {Lanewise<kFunction>::Execute});
}

}  // namespace ptx

#endif  // TFBS_TESTS_EMULATOR_PTX_LANEWISE_H_
