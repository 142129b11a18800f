#include "tf_ops/run_on_cpu.h"

#include <cstdlib>
#include <mutex>

#include "core/workspace.h"

namespace tfbs::tf_ops {

Status RunOnCpu(const Op& op, const Tensors& inputs, const Tensors& outputs, void* workspace,
                const cpu::Threads& threads) {
  // Ops that run side by side share the cores, so a second one would gain nothing from its own.
  static std::mutex mutex;
  static void* kept = nullptr;
  static int kept_threads = 0;
  const std::unique_lock<std::mutex> lock(mutex, std::try_to_lock);
  if (lock && kept_threads < threads.count) {
    std::free(kept);
    // Only the pages that a worker has used take memory.
    kept = std::aligned_alloc(Workspace::kAlignment, threads.count * cpu::kKeptScratchBytes);
    kept_threads = kept ? threads.count : 0;
  }
  return cpu::Run(op, inputs, outputs, workspace, threads, lock ? kept : nullptr);
}

}  // namespace tfbs::tf_ops
