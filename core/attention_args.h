// Kernel arguments of attention. Tensors are [batch, length, heads, size].
#ifndef TFBS_CORE_ATTENTION_ARGS_H_
#define TFBS_CORE_ATTENTION_ARGS_H_

#include "core/dropout.h"
#include "core/dynamic_mask.h"

namespace tfbs {

class MaskPlan;

inline constexpr int kMaxHeadSize = 256;
// Marks a "blind" query, which sees no key, in the log-sum-exp below. Any other query's weights sum
// to at least 1, so their logarithm is never negative.
inline constexpr float kBlind = -1;

// Any size may be zero, except the key size and the numbers of heads.
struct AttentionInputs {
  const MaskPlan* mask;
  int64_t batch;
  int32_t query_length, key_length, heads, key_heads, key_size, value_size;
  float scale;
  float soft_cap;  // or zero
  bool offset_by_example;
  bool counts_padding;  // there is a key_mask, and the mask depends on where its padding starts
  Input query, key, value;
  Input key_mask;      // optional; bool [batch, key length]
  Input segment_ids;   // optional; int64 [batch, key length], looked up by position for a query
  Input query_offset;  // optional; int64, a scalar or [batch]
  Input bias;          // optional; float32 or of the data's dtype
  int64_t bias_strides[4];  // by batch, head, query and key; 0 where its size is 1
  DynamicMask dynamic;
  Dropout dropout;  // indexed by the flat position in [batch, heads, queries, keys]
};

// The log-sum-exp is float32 [batch, heads, query length, 2]: a shift, such as the row's largest
// score, and the log of the sum of exp(score - shift). They are kept apart because a bias of -1e9
// would swallow the second. A query that sees no key has (0, kBlind), and an output of zeros.
//
// A key or value that a query does not see may hold anything, NaN included.
struct AttentionArgs {
  AttentionInputs inputs;
  Output output, logsumexp;
};

struct AttentionGradArgs {
  AttentionInputs inputs;
  Input doutput, output, logsumexp;
  Output dquery, dkey, dvalue;
  Output dbias;  // optional; in the bias's shape
  int64_t bias_size;
  Input dlogsumexp;  // optional; float32 [batch, heads, query length], of the two terms' sum
};

}  // namespace tfbs

#endif  // TFBS_CORE_ATTENTION_ARGS_H_
