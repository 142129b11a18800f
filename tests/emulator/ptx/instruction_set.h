// The instructions that the interpreter knows. Each is listed with all its modifiers and its number
// of operands, so that no variant is ever executed as if it were another.
#ifndef TFBS_TESTS_EMULATOR_PTX_INSTRUCTION_SET_H_
#define TFBS_TESTS_EMULATOR_PTX_INSTRUCTION_SET_H_

#include <string>
#include <unordered_map>

#include "tests/emulator/ptx/program.h"

namespace ptx {

class InstructionSet {
 public:
  static const InstructionSet& Get();

  // A pattern gives alternatives in braces, as in "add.{s32,u32}".
  void Define(const std::string& pattern, size_t operands, Definition definition);

  // Null if there is none.
  const Definition* Find(const std::string& opcode, size_t operands) const;

 private:
  std::unordered_map<std::string, Definition> definitions_;
};

// Each is in the file of that name.
void DefineArithmetic(InstructionSet& set);
void DefineControl(InstructionSet& set);
void DefineConversions(InstructionSet& set);
void DefineMatrices(InstructionSet& set);
void DefineTransfers(InstructionSet& set);
void DefineWarpgroups(InstructionSet& set);

}  // namespace ptx

#endif  // TFBS_TESTS_EMULATOR_PTX_INSTRUCTION_SET_H_
