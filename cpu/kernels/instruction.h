// Runs one instruction of an elementwise program (core/instruction.h) on some elements.
#ifndef TFBS_CPU_KERNELS_INSTRUCTION_H_
#define TFBS_CPU_KERNELS_INSTRUCTION_H_

#include "core/instruction.h"
#include "cpu/kernels/activation.h"

namespace tfbs::cpu::TFBS_ISA {

// The kind must compute, and must not be kSelect. The result may lie over an operand.
TFBS_LOOP inline void RunInstruction(Instruction::Kind kind, const float* first,
                                     const float* second, int64_t size, float* result) {
  using Kind = Instruction::Kind;
  const auto apply = [=](auto function) {
    ForVectors(size, [=](int64_t i, auto n) {
      Store(result + i, function(Load(first + i, n), Load(second + i, n)), n);
    });
  };
  switch (kind) {
    case Kind::kAdd:
      return apply([](Vec a, Vec b) { return a + b; });
    case Kind::kSubtract:
      return apply([](Vec a, Vec b) { return a - b; });
    case Kind::kMultiply:
      return apply([](Vec a, Vec b) { return a * b; });
    case Kind::kDivide:
      return apply([](Vec a, Vec b) { return a / b; });
    case Kind::kMaximum:
      return apply([](Vec a, Vec b) { return b == b ? AtLeast(a, b) : b; });
    case Kind::kMinimum:
      return apply([](Vec a, Vec b) { return b == b ? AtMost(a, b) : b; });
    case Kind::kNegate:
      return apply([](Vec a, Vec) { return -a; });
    case Kind::kAbs:
      return apply([](Vec a, Vec) { return Abs(a); });
    case Kind::kRelu:
      return apply([](Vec a, Vec) { return Relu(a); });
    case Kind::kRelu6:
      return apply([](Vec a, Vec) { return Relu6(a); });
    case Kind::kLeakyRelu:
      return apply([](Vec a, Vec b) { return LeakyRelu(a, b); });
    case Kind::kElu:
      return apply([](Vec a, Vec) { return Elu(a); });
    case Kind::kSoftplus:
      return apply([](Vec a, Vec) { return Softplus(a); });
    case Kind::kSigmoid:
      return apply([](Vec a, Vec) { return Sigmoid(a); });
    case Kind::kTanh:
      return apply([](Vec a, Vec) { return Tanh(a); });
    case Kind::kGreater:
      return apply([](Vec a, Vec b) { return a > b ? Splat(1) : Vec{}; });
    case Kind::kGreaterEqual:
      return apply([](Vec a, Vec b) { return a >= b ? Splat(1) : Vec{}; });
    case Kind::kIf:
      return apply([](Vec a, Vec b) { return a != 0.0f ? b : -Vec{}; });
    default:
      return apply([](Vec a, Vec b) { return a == 0.0f ? b : -Vec{}; });
  }
}

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_INSTRUCTION_H_
