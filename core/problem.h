// What an op hands to a back end: the kernel arguments of any one op.
#ifndef TFBS_CORE_PROBLEM_H_
#define TFBS_CORE_PROBLEM_H_

#include <variant>

#include "core/attention_args.h"
#include "core/conv_args.h"
#include "core/elementwise_args.h"
#include "core/group_norm.h"
#include "core/matmul_args.h"
#include "core/norm_args.h"
#include "core/recurrence_args.h"

namespace tfbs {

// One checked call of an op. A back end has an overload for each alternative. It must write every
// element of every output that is present, also when the batch is empty.
using Problem =
    std::variant<MatmulArgs, SampledMatmulArgs, EpilogueGradArgs, L2NormalizeArgs,
                 L2NormalizeGradArgs, NormArgs, NormGradArgs, ConvArgs, ConvFilterGradArgs,
                 PackedConvArgs, ChannelwiseArgs, ExpandedDepthwiseArgs, ConcatArgs, GroupNormArgs,
                 RecurrenceArgs, ElementwiseArgs, AttentionArgs, AttentionGradArgs>;

}  // namespace tfbs

#endif  // TFBS_CORE_PROBLEM_H_
