// The kernel arguments of an elementwise program on images with their channels last.
#ifndef TFBS_CORE_ELEMENTWISE_ARGS_H_
#define TFBS_CORE_ELEMENTWISE_ARGS_H_

#include "core/instruction.h"

namespace tfbs {

// The program computes in float32, and its last instruction gives y. It has three kinds that read:
// kInput reads one of `x`, kState one of `vectors`, and kConstant one of `constants`.
struct ElementwiseArgs {
  static constexpr int kMostInputs = 4;

  int64_t batch, positions, channels;
  Input x[kMostInputs];    // each [batch, positions, channels]; y may lie over any of them
  Input vectors;           // optional; [any, batch, channels]
  const float* constants;  // optional; [any, channels]
  Output y;
  int32_t instructions;
  Instruction program[Instruction::kMost];

  TFBS_INLINE int64_t size() const { return batch * positions * channels; }
};

}  // namespace tfbs

#endif  // TFBS_CORE_ELEMENTWISE_ARGS_H_
