// Cuts the three steps of group norm into tasks.
#include <cmath>

#include "cpu/launch/launchers.h"

namespace tfbs::cpu {
namespace {

constexpr int64_t kGroupsInTask = 16;

void CombineGroups(const GroupNormJob& job, int64_t task, int) {
  const int64_t end = std::min((task + 1) * kGroupsInTask, job.args.batch * job.args.groups);
  for (int64_t index = task * kGroupsInTask; index < end; ++index) {
    job.Combine(index, [](float x) { return 1 / std::sqrt(x); });
  }
}

}  // namespace

void Launch(const GroupNormArgs& args, Context& context) {
  if (args.positions == 0) return;
  const GroupNormJob job = GroupNormJob::In(context.workspace, args);
  const int64_t runs = args.batch * args.runs();
  const int64_t tasks = runs * CeilDiv(args.channels, kGroupNormChannels);
  const int workers =
      context.Workers(8.0 * args.batch * args.positions * args.channels / context.build.lanes);
  context.RunInShares(context.build.RunMoments, job, tasks, workers);
  context.RunInShares(CombineGroups, job, CeilDiv(args.batch * args.groups, kGroupsInTask),
                      context.Workers(16.0 * runs * args.channels));
  context.RunInShares(context.build.NormalizeRun, job, tasks, workers);
}

}  // namespace tfbs::cpu
