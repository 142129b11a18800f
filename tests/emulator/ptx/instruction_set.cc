#include "tests/emulator/ptx/instruction_set.h"

#include <algorithm>

namespace ptx {
namespace {

std::string Key(const std::string& opcode, size_t operands) {
  return opcode + " " + std::to_string(operands);
}

}  // namespace

const InstructionSet& InstructionSet::Get() {
  static const InstructionSet* const known = [] {
    auto* set = new InstructionSet;
    DefineArithmetic(*set);
    DefineControl(*set);
    DefineConversions(*set);
    DefineMatrices(*set);
    DefineTransfers(*set);
    DefineWarpgroups(*set);
    return set;
  }();
  return *known;
}

void InstructionSet::Define(const std::string& pattern, size_t operands, Definition definition) {
  const size_t open = pattern.find('{'), close = pattern.find('}');
  if (open == std::string::npos) {
    definitions_[Key(pattern, operands)] = definition;
    return;
  }
  for (size_t begin = open + 1; begin <= close;) {
    const size_t end = std::min(pattern.find(',', begin), close);
    const std::string choice = pattern.substr(begin, end - begin);
    Define(pattern.substr(0, open) + choice + pattern.substr(close + 1), operands, definition);
    begin = end + 1;
  }
}

const Definition* InstructionSet::Find(const std::string& opcode, size_t operands) const {
  const auto found = definitions_.find(Key(opcode, operands));
  return found == definitions_.end() ? nullptr : &found->second;
}

}  // namespace ptx
