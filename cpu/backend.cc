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

int64_t WorkspaceBytes(const Problem& problem, const Build& build, int threads) {
  Context context{build, Workspace(), threads, nullptr};
  Dispatch(problem, context);
  return context.workspace.bytes();
}

// How long helpers wait for the next op. In an optimised model that is usually one of ours. In
// training it is often a stock op, which needs the threads that they hold.
std::chrono::microseconds PatienceAfter(const Op& op) {
  return std::chrono::microseconds(IsInOptimizedModels(op.schema()) ? 200 : 10);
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

bool IsInOptimizedModels(const OpSchema& schema) {
  constexpr std::string_view kNames[] = {"PackedMatmul", "Norm",          "Attention",
                                         "PackedConv",   "DepthwiseConv", "ExpandedDepthwiseConv",
                                         "Pool",         "Concat",        "GroupNorm",
                                         "Elementwise",  "Recurrence"};
  return std::find(std::begin(kNames), std::end(kNames), schema.name) != std::end(kNames);
}

int64_t WorkspaceBytes(const Op& op, const Tensors& inputs, const Tensors& outputs, int threads) {
  const Problem problem = op.Bind(inputs, outputs);
  int64_t bytes = 0;
  for (const Build* build : SupportedBuilds()) {
    bytes = std::max(bytes, WorkspaceBytes(problem, *build, threads));
  }
  return bytes;
}

int64_t WorkspaceBytesNow(const Op& op, const Tensors& inputs, const Tensors& outputs,
                          int threads) {
  const Build* build;
  // Without a build, Run gives the error.
  return ActiveBuild(build).ok() ? WorkspaceBytes(op.Bind(inputs, outputs), *build, threads) : 0;
}

Status Run(const Op& op, const Tensors& inputs, const Tensors& outputs, void* workspace,
           const Threads& threads, void* kept_scratch) {
  const Build* build;
  TFBS_RETURN_IF_ERROR(ActiveBuild(build));
  TFBS_RETURN_IF_ERROR(op.CheckValues(inputs).In(op.schema().label));
  for (const Tensor& output : outputs) {
    if (output) PreferHugePages(output);
  }
  const Problem problem = op.Bind(inputs, outputs);
  Team team(threads, PatienceAfter(op));
  Context context{*build, Workspace(workspace), threads.count, &team,
                  static_cast<char*>(kept_scratch)};
  Dispatch(problem, context);
  ++CallCount(Backend::kCpu, op.schema());
  return {};
}

}  // namespace tfbs::cpu
