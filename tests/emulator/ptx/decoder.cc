// Reads one kernel of a module: its parameters, registers, labels and instructions.
#include <charconv>
#include <unordered_map>

#include "tests/emulator/ptx/instruction_set.h"
#include "tests/emulator/ptx/program.h"
#include "tests/emulator/ptx/tokens.h"

namespace ptx {
namespace {

class Decoder {
 public:
  Decoder(std::string_view module, size_t start) : tokens_(module, start) {
    scopes_.emplace_back().operands = {{"%tid.x", {kThreadIndex}},
                                       {"%ctaid.x", {kBlockIndex}},
                                       {"%ntid.x", {kBlockSize}},
                                       {"%nctaid.x", {kGridSize}}};
    // All shared memory is dynamic, so every such array starts at its beginning.
    const std::string_view before = module.substr(0, start), declaration = ".extern .shared";
    for (size_t at = 0; (at = before.find(declaration, at)) != before.npos; ++at) {
      const size_t end = before.find('[', at), begin = before.rfind(' ', end) + 1;
      Name(before.substr(begin, end - begin), Constant(kSharedBase));
    }
  }

  Kernel ReadKernel() && {
    tokens_.Expect(".entry");
    kernel_.name = tokens_.Take();
    tokens_.Expect("(");
    while (!tokens_.TakeIf(")")) ReadParameter();
    while (tokens_.Peek() != "{") ReadLaunchBound();
    do {
      ReadStatement();
    } while (scopes_.size() > 1);
    Instruction end;  // a kernel need not finish with ret
    end.flow = Flow::kExit;
    kernel_.code.push_back(end);
    ResolveBranches();
    MarkWgmmaRegisters();
    return std::move(kernel_);
  }

 private:
  struct Scope {
    std::unordered_map<std::string_view, Operand> operands;
    // For each declaration such as %r<12>, whether its registers are wide.
    std::unordered_map<std::string_view, bool> families;
  };

  void Name(std::string_view name, Operand operand) { scopes_.back().operands[name] = operand; }

  Operand NewRegister(bool is_wide) {
    const Operand operand = {kernel_.rows, is_wide};
    kernel_.rows += is_wide ? 2 : 1;
    return operand;
  }

  Operand Constant(uint64_t bits) {
    const auto [entry, is_new] = constants_.try_emplace(bits);
    if (is_new) {
      entry->second = NewRegister(true);
      kernel_.constants.emplace_back(entry->second, bits);
    }
    return entry->second;
  }

  // An integer in decimal or after 0x, or the bits of a float after 0f.
  uint64_t ReadNumber() {
    const bool is_negative = tokens_.TakeIf("-");
    const std::string_view token = tokens_.Take(), prefix = token.substr(0, 2);
    const bool is_hexadecimal = prefix == "0x" || prefix == "0f";
    const bool is_octal = !is_hexadecimal && token[0] == '0';
    const char* const end = token.data() + token.size() - (token.back() == 'U');
    uint64_t value = 0;
    const auto parsed = is_hexadecimal
                            ? std::from_chars(token.data() + 2, end, value, 16)
                            : std::from_chars(token.data(), end, value, is_octal ? 8 : 10);
    if (parsed.ptr != end || parsed.ec != std::errc() || (is_negative && prefix == "0f")) {
      tokens_.Refuse("unknown number " + std::string(token));
    }
    return is_negative ? -value : value;
  }

  size_t ReadTypeBytes() {
    const std::string_view type = tokens_.Take();
    if (type == ".pred") return 1;
    for (const size_t bytes : {1, 2, 4, 8}) {
      if (type.size() > 2 && type.substr(2) == std::to_string(8 * bytes)) return bytes;
    }
    tokens_.Refuse("unknown type " + std::string(type));
  }

  void ReadParameter() {
    tokens_.Expect(".param");
    const size_t declared_alignment = tokens_.TakeIf(".align") ? ReadNumber() : 1;
    size_t bytes = ReadTypeBytes();
    const size_t alignment = std::max(declared_alignment, bytes);
    if (tokens_.TakeIf(".ptr")) {  // a hint about what it points at
      tokens_.TakeIf(".global");
      if (tokens_.TakeIf(".align")) ReadNumber();
    }
    const std::string_view name = tokens_.Take();
    if (tokens_.TakeIf("[")) {
      bytes *= ReadNumber();
      tokens_.Expect("]");
    }
    tokens_.TakeIf(",");
    const size_t offset = (kernel_.parameter_bytes + alignment - 1) / alignment * alignment;
    kernel_.parameters.push_back({offset, bytes});
    kernel_.parameter_bytes = offset + bytes;
    Name(name, Constant(offset));
  }

  void ReadLaunchBound() {
    const std::string_view directive = tokens_.Take();
    if (directive != ".maxntid" && directive != ".reqntid" && directive != ".minnctapersm") {
      tokens_.Refuse("unknown directive " + std::string(directive));
    }
    uint64_t product = ReadNumber();
    while (tokens_.TakeIf(",")) product *= ReadNumber();
    if (directive != ".minnctapersm") kernel_.max_threads = product;
  }

  void ReadStatement() {
    if (tokens_.TakeIf("{")) {
      scopes_.emplace_back();
    } else if (tokens_.TakeIf("}")) {
      scopes_.pop_back();
    } else if (tokens_.TakeIf(".reg")) {
      ReadRegisters();
    } else if (tokens_.TakeIf(".pragma")) {  // advice to the assembler
      while (tokens_.Take() != ";") continue;
    } else {
      ReadInstructionOrLabel();
    }
  }

  void ReadRegisters() {
    const bool is_wide = ReadTypeBytes() == 8;
    do {
      const std::string_view name = tokens_.Take();
      if (tokens_.TakeIf("<")) {
        ReadNumber();
        tokens_.Expect(">");
        scopes_.back().families[name] = is_wide;
      } else {
        Name(name, NewRegister(is_wide));
      }
    } while (tokens_.TakeIf(","));
    tokens_.Expect(";");
  }

  // A family's registers get their rows as they appear, which keeps those in use close together.
  Operand ReadValue() {
    const std::string_view next = tokens_.Peek();
    if (next == "-" || (!next.empty() && std::isdigit(next[0]))) return Constant(ReadNumber());
    const std::string_view name = tokens_.Take();
    if (name == "_") return NewRegister(false);  // a result that nothing reads
    const std::string_view stem = name.substr(0, name.find_last_not_of("0123456789") + 1);
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      if (const auto known = scope->operands.find(name); known != scope->operands.end()) {
        return known->second;
      }
      if (const auto family = scope->families.find(stem); family != scope->families.end()) {
        return scope->operands[name] = NewRegister(family->second);
      }
    }
    tokens_.Refuse("unknown operand " + std::string(name));
  }

  void ReadOperand(std::vector<Operand>& operands) {
    if (tokens_.TakeIf("{")) {
      do {
        operands.push_back(ReadValue());
      } while (tokens_.TakeIf(","));
      tokens_.Expect("}");
    } else if (tokens_.TakeIf("[")) {
      operands.push_back(ReadValue());
      if (tokens_.TakeIf("+")) operands.back().offset = ReadNumber();
      tokens_.Expect("]");
    } else {
      operands.push_back(ReadValue());
    }
  }

  void ReadInstructionOrLabel() {
    Instruction instruction;
    instruction.line = tokens_.line();
    if (tokens_.TakeIf("@")) {
      instruction.guard_is_negated = tokens_.TakeIf("!");
      instruction.guard = ReadValue();
    }
    instruction.opcode = tokens_.Take();
    if (tokens_.TakeIf(":")) {
      if (!labels_.emplace(instruction.opcode, kernel_.code.size()).second) {
        tokens_.Refuse("a second label " + std::string(instruction.opcode));
      }
      return;
    }
    std::string opcode(instruction.opcode);
    if (opcode[0] == '.') tokens_.Refuse("unknown directive " + opcode);
    // Only the braces tell a mov that splits a register from one that joins two.
    if (opcode.substr(0, 4) == "mov." && tokens_.Peek() == "{") opcode += ".split";
    if (opcode == "bra" || opcode == "bra.uni") {
      branches_.emplace_back(kernel_.code.size(), tokens_.Take());
    } else if (tokens_.Peek() != ";") {
      do {
        ReadOperand(instruction.operands);
      } while (tokens_.TakeIf(",") || tokens_.TakeIf("|"));
    }
    const size_t count = instruction.operands.size();
    const Definition* definition = InstructionSet::Get().Find(opcode, count);
    if (!definition) {
      tokens_.Refuse("unknown instruction " + opcode + " with " + std::to_string(count) +
                     " operands");
    }
    tokens_.Expect(";");
    static_cast<Definition&>(instruction) = *definition;
    kernel_.code.push_back(std::move(instruction));
  }

  void ResolveBranches() {
    for (const auto& [index, label] : branches_) {
      if (!labels_.count(label)) tokens_.Refuse("unknown label " + std::string(label));
      kernel_.code[index].target = labels_[label];
    }
  }

  // Only the instructions that share a register with a wgmma need to be watched as they run.
  void MarkWgmmaRegisters() {
    const auto is_wgmma = [](const Instruction& instruction) {
      return instruction.opcode.substr(0, 9) == "wgmma.mma";
    };
    std::vector<bool> is_watched(kernel_.rows);
    for (const Instruction& instruction : kernel_.code) {
      if (!is_wgmma(instruction)) continue;
      kernel_.uses_wgmma = true;
      for (const Operand& operand : instruction.operands) {
        if (!operand.is_wide) is_watched[operand.row] = true;  // not a descriptor or a constant
      }
    }
    for (Instruction& instruction : kernel_.code) {
      if (is_wgmma(instruction)) continue;
      for (const Operand& operand : instruction.operands) {
        instruction.touches_wgmma_registers |= is_watched[operand.row];
      }
    }
  }

  Tokens tokens_;
  Kernel kernel_;
  std::vector<Scope> scopes_;
  std::unordered_map<uint64_t, Operand> constants_;
  std::unordered_map<std::string_view, int> labels_;
  std::vector<std::pair<int, std::string_view>> branches_;
};

}  // namespace

std::optional<Kernel> Decode(std::string_view module, const std::string& name) {
  const size_t start = module.find(".entry " + name + "(");
  if (start == module.npos) return std::nullopt;
  return Decoder(module, start).ReadKernel();
}

}  // namespace ptx
