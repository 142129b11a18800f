// Sizes an op's workspace and runs the op, both by calling its launcher in cpu/launch/.
#include "cpu/backend.h"

#include <sys/mman.h>

#include <algorithm>

#include "core/call_counts.h"
#include "cpu/builds.h"
#include "cpu/launch/launchers.h"

namespace tfbs::cpu {
namespace {

void Dispatch(const Problem& problem, Context& context) {
  std::visit([&](const auto& args) { Launch(args, context); }, problem);
}

// malloc maps a buffer of this size afresh each time, and filling it through 4 KiB page faults
// takes longer than any of our sweeps. The advice changes no data, and the system may ignore it.
void PreferHugePages(const Tensor& tensor) {
  constexpr int64_t kAlwaysFresh = 32 << 20, kHugePage = 2 << 20;
  const int64_t bytes = tensor.size() * SizeOf(tensor.dtype);
  if (bytes < kAlwaysFresh) return;
  const int64_t start = reinterpret_cast<intptr_t>(tensor.data), first = RoundUp(start, kHugePage);
  madvise(reinterpret_cast<void*>(first), (start + bytes - first) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
}

}  // namespace

// Gives the most that any build needs, because a compiled function keeps the size of its workspace
// even if SetIsa later chooses another build.
int64_t WorkspaceBytes(const Op& op, const Tensors& inputs, const Tensors& outputs, int threads) {
  const Problem problem = op.Bind(inputs, outputs);
  int64_t bytes = 0;
  for (const Build* build : SupportedBuilds()) {
    Context context{*build, Workspace(), threads, nullptr};
    Dispatch(problem, context);
    bytes = std::max(bytes, context.workspace.bytes());
  }
  return bytes;
}

Status Run(const Op& op, const Tensors& inputs, const Tensors& outputs, void* workspace,
           const Threads& threads) {
  const Build* build;
  TFBS_RETURN_IF_ERROR(ActiveBuild(build));
  TFBS_RETURN_IF_ERROR(op.CheckValues(inputs).In(op.schema().label));
  for (const Tensor& output : outputs) {
    if (output) PreferHugePages(output);
  }
  Team team(threads);
  Context context{*build, Workspace(workspace), threads.count, &team};
  Dispatch(op.Bind(inputs, outputs), context);
  ++CallCount(Backend::kCpu, op.schema());
  return {};
}

}  // namespace tfbs::cpu
