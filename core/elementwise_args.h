// The kernel arguments of an elementwise program on tensors with their channels last.
#ifndef TFBS_CORE_ELEMENTWISE_ARGS_H_
#define TFBS_CORE_ELEMENTWISE_ARGS_H_

#include "core/instruction.h"

namespace tfbs {

// The program computes in float32, and its last instruction gives y. It has three kinds that read:
// kInput and kSwappedInput read one of `x`, and kConstant one of `constants`.
struct ElementwiseArgs {
  static constexpr int kMostInputs = 6;
  static constexpr int kMostSwappedChannels = 512;

  // `[rows, channels]`. If it is broadcast, each of its rows serves `repeats` neighbouring rows of
  // y, and after its last row it starts again.
  struct Operand {
    Input values;
    int64_t rows, repeats;

    TFBS_INLINE int64_t RowFor(int64_t row_of_y) const { return row_of_y / repeats % rows; }
  };

  int64_t rows, channels;
  Operand x[kMostInputs];
  const float* constants;  // optional; [any, channels]
  Output y;
  int32_t instructions;
  Instruction program[Instruction::kMost];
};

}  // namespace tfbs

#endif  // TFBS_CORE_ELEMENTWISE_ARGS_H_
