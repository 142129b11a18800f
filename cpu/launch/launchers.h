// A launcher lays out an op's workspace, cuts it into tasks and runs them. It is compiled once, and
// reaches the kernels through a Build.
#ifndef TFBS_CPU_LAUNCH_LAUNCHERS_H_
#define TFBS_CPU_LAUNCH_LAUNCHERS_H_

#include "core/problem.h"
#include "cpu/launch/context.h"

namespace tfbs::cpu {

// The products on unpacked blocks of any size. MatmulJob explains `by_feature`.
void LaunchBlocks(const MatmulArgs& args, Context& context, bool by_feature = false);
void LaunchBlocks(const SampledMatmulArgs& args, Context& context);
// The products that go a panel at a time: those on packed weights, and the grouped ones.
void LaunchPanels(const MatmulArgs& args, Context& context);
void LaunchPanels(const SampledMatmulArgs& args, Context& context);

inline void Launch(const MatmulArgs& args, Context& context) {
  const bool by_panels = args.weights.packing == Packing::kTiles || args.groups.sizes;
  by_panels ? LaunchPanels(args, context) : LaunchBlocks(args, context);
}
inline void Launch(const SampledMatmulArgs& args, Context& context) {
  args.groups.sizes ? LaunchPanels(args, context) : LaunchBlocks(args, context);
}
void Launch(const ConvArgs& args, Context& context);
void Launch(const ConvFilterGradArgs& args, Context& context);
void Launch(const PackedConvArgs& args, Context& context);
void Launch(const ChannelwiseArgs& args, Context& context);
void Launch(const ExpandedDepthwiseArgs& args, Context& context);
void Launch(const ElementwiseArgs& args, Context& context);
void Launch(const ConcatArgs& args, Context& context);
void Launch(const GroupNormArgs& args, Context& context);
void Launch(const RecurrenceArgs& args, Context& context);
void Launch(const L2NormalizeArgs& args, Context& context);
void Launch(const L2NormalizeGradArgs& args, Context& context);
void Launch(const EpilogueGradArgs& args, Context& context);
void Launch(const NormArgs& args, Context& context);
void Launch(const NormGradArgs& args, Context& context);
void Launch(const AttentionArgs& args, Context& context);
void Launch(const AttentionGradArgs& args, Context& context);

}  // namespace tfbs::cpu

#endif  // TFBS_CPU_LAUNCH_LAUNCHERS_H_
