// Every op's schema; each is defined beside its op.
#ifndef TFBS_CORE_SCHEMAS_H_
#define TFBS_CORE_SCHEMAS_H_

#include "core/op.h"

namespace tfbs {

OpSchema MatmulSchema();
OpSchema SampledMatmulSchema();
OpSchema PackedMatmulSchema();
OpSchema GroupedMatmulSchema();
OpSchema GroupedMatmulGradSchema();
OpSchema EpilogueGradSchema();
OpSchema L2NormalizeSchema();
OpSchema L2NormalizeGradSchema();
OpSchema NormSchema();
OpSchema NormGradSchema();
OpSchema ConvSchema();
OpSchema ConvFilterGradSchema();
OpSchema PackedConvSchema();
OpSchema DepthwiseConvSchema();
OpSchema ExpandedDepthwiseConvSchema();
OpSchema PoolSchema();
OpSchema ConcatSchema();
OpSchema GroupNormSchema();
OpSchema RecurrenceSchema();
OpSchema ElementwiseSchema();
OpSchema AttentionSchema();
OpSchema AttentionGradSchema();

}  // namespace tfbs

#endif  // TFBS_CORE_SCHEMAS_H_
