// The elements of the plans' tables, which host and device code share.
#ifndef TFBS_CORE_ENTRIES_H_
#define TFBS_CORE_ENTRIES_H_

#include "core/types.h"

namespace tfbs {

// One block of a line of BlockLines.
struct alignas(8) BlockEntry {
  int32_t source;  // reads inputs from source * in_block
  int32_t block;   // its index in the weights
};

// The most outputs in a line of GroupLines.
inline constexpr int kGroupLineWidth = 32;

// One input channel of a line of GroupLines. Its weight for the line's output j is at
// weight + columns[map + j].
struct GroupTerm {
  int32_t input, weight, map;
};

}  // namespace tfbs

#endif  // TFBS_CORE_ENTRIES_H_
