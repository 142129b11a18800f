// A launcher lays out an op's workspace, cuts it into tasks and runs them. It is compiled once, and
// reaches the kernels through a Build. A problem with no overload here is reported as
// unimplemented.
#ifndef TFBS_CPU_LAUNCH_LAUNCHERS_H_
#define TFBS_CPU_LAUNCH_LAUNCHERS_H_

#include "core/problem.h"
#include "cpu/launch/context.h"

namespace tfbs::cpu {

// With `by_feature`, as MatmulJob has it.
void Launch(const MatmulArgs& args, Context& context, bool by_feature = false);
void Launch(const SampledMatmulArgs& args, Context& context);
void Launch(const ConvArgs& args, Context& context);
void Launch(const ConvFilterGradArgs& args, Context& context);
void Launch(const L2NormalizeArgs& args, Context& context);
void Launch(const L2NormalizeGradArgs& args, Context& context);
void Launch(const EpilogueGradArgs& args, Context& context);
void Launch(const NormArgs& args, Context& context);
void Launch(const NormGradArgs& args, Context& context);
void Launch(const AttentionArgs& args, Context& context);
void Launch(const AttentionGradArgs& args, Context& context);

}  // namespace tfbs::cpu

#endif  // TFBS_CPU_LAUNCH_LAUNCHERS_H_
