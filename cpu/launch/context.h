// What every launcher uses to take workspace, to choose a number of workers and to run tasks.
#ifndef TFBS_CPU_LAUNCH_CONTEXT_H_
#define TFBS_CPU_LAUNCH_CONTEXT_H_

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/workspace.h"
#include "cpu/kernels/build.h"
#include "cpu/team.h"

namespace tfbs::cpu {

// With this many tasks each, workers end close together whatever the tasks' lengths.
inline constexpr int64_t kTasksPerWorker = 8;

// Deals the row blocks out in one share for each worker, and cuts the last block of each share into
// parts. With fewer row blocks than workers, several workers start on the parts of each.
inline RowTasks CutRowBlocks(int64_t blocks, int64_t columns, int workers) {
  const int64_t shares = std::min<int64_t>(blocks, workers);
  const int64_t parts = workers == 1 ? 1 : CeilDiv(kTasksPerWorker * workers, shares);
  return {blocks, columns, shares, std::min(columns, parts)};
}

// Into how many shares to cut each of `tasks`, so that workers end together. It is no more than
// that needs, since each share reads its task's input again.
inline int64_t EvenShares(int64_t tasks, int workers, int64_t most) {
  const int64_t even = workers / std::gcd<int64_t>(tasks, workers);
  return std::min({even, CeilDiv(kTasksPerWorker * workers, tasks), most});
}

// What a launcher works with. It is called once without a team, to size the workspace, so the
// workspace that it takes must not shrink as `threads` grows.
struct Context {
  // The rough cost, in vector operations, that pays for waking a thread.
  static constexpr double kWorkerCost = 2e4;

  bool sizing() const { return !team; }

  int Workers(double cost) const {
    return static_cast<int>(std::max(1.0, std::min<double>(cost / kWorkerCost, threads)));
  }

  // It comes from the kept scratch (backend.h) while that has room. The workspace gives up as much
  // either way, because some launchers decide by how much of it is taken.
  template <class T>
  Scratch<T> TakeScratch(int workers, int64_t count) {
    const int64_t stride = RoundUp(count, Workspace::kAlignment / sizeof(T));
    T* const in_workspace = workspace.Take<T>(workers * stride);
    const int64_t start = kept_bytes, end = start + stride * sizeof(T);
    if (!kept_scratch || end > kKeptScratchBytes) return {in_workspace, stride};
    kept_bytes = end;
    return {reinterpret_cast<T*>(kept_scratch + start), kKeptScratchBytes / sizeof(T)};
  }

  // For each worker, the row block that it has packed: none so far.
  Scratch<int64_t> TakePackedBlockIndices(int workers) {
    const Scratch<int64_t> held = TakeScratch<int64_t>(workers, 1);
    for (int worker = 0; team && worker < workers; ++worker) *held.of(worker) = -1;
    return held;
  }

  // What a convolution reads in place of a position outside the image.
  const float* TakeZeros(int64_t count) {
    float* const zeros = workspace.Take<float>(count);
    Clear({zeros, DType::kFloat32}, count);
    return zeros;
  }

  void Clear(Output array, int64_t count) const {
    if (team && count > 0) std::memset(array.data, 0, count * SizeOf(array.dtype));
  }

  template <class Job>
  void Run(Kernel<Job>* kernel, const Job& job, int64_t tasks, int workers) const {
    if (team) team->For(tasks, workers, [kernel, &job](int64_t i, int w) { kernel(job, i, w); });
  }

  // For tasks whose neighbours read the same memory.
  template <class Job>
  void RunInShares(Kernel<Job>* kernel, const Job& job, int64_t tasks, int workers) const {
    if (!team) return;
    team->ForInShares(tasks, workers, [kernel, &job](int64_t i, int w) { kernel(job, i, w); });
  }

  const Build& build;
  Workspace workspace;
  int threads;
  Team* team;
  char* kept_scratch = nullptr;
  int64_t kept_bytes = 0;  // that are taken of each worker's part
};

}  // namespace tfbs::cpu

#endif  // TFBS_CPU_LAUNCH_CONTEXT_H_
