// One step of an elementwise program. A recurrence's cell is such a program (recurrence_args.h),
// and the elementwise op runs one by itself (elementwise_args.h).
#ifndef TFBS_CORE_INSTRUCTION_H_
#define TFBS_CORE_INSTRUCTION_H_

#include "core/types.h"

namespace tfbs {

// Gives a value for each element. Saved models hold the numbers of the kinds.
struct Instruction {
  enum class Kind : int32_t {
    // These read the op's inputs, and `first` says which. Each op has its own meaning for them.
    kInput,
    kProduct,
    kState,
    kConstant,
    // These compute. `first` and `second` are the numbers of earlier instructions.
    kAdd,
    kSubtract,
    kMultiply,
    kMaximum,
    kMinimum,
    kSelect,  // `first` where a recurrence's mask is true, and `second` elsewhere
    kSigmoid,
    kTanh,
    // A cell has none of the rest.
    kDivide,
    kNegate,
    kAbs,
    kRelu,
    kRelu6,
    kLeakyRelu,  // `second` is the slope
    kElu,
    kSoftplus,
    kGreater,  // These two give 1 or 0.
    kGreaterEqual,
    // `second` where `first` is not zero, or where it is. Elsewhere they give -0, which changes
    // nothing that it is added to.
    kIf,
    kUnless,
    kSwappedInput,  // as kInput, with the two halves of the channels swapped
  };
  static constexpr int kMost = 64;  // in a program

  Kind kind;
  int32_t first, second;

  TFBS_INLINE bool reads() const { return kind <= Kind::kConstant || kind == Kind::kSwappedInput; }
};

}  // namespace tfbs

#endif  // TFBS_CORE_INSTRUCTION_H_
