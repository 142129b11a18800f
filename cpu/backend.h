// The CPU back end, as its entry points see it.
#ifndef TFBS_CPU_BACKEND_H_
#define TFBS_CPU_BACKEND_H_

#include <functional>
#include <string>
#include <vector>

#include "core/op.h"

namespace tfbs::cpu {

// The caller's thread pool. The calling thread claims work too and waits only for work that has
// started, so a call finishes even if no scheduled function ever gets a thread.
struct Threads {
  int count = 1;  // the most that may work at once, the caller included
  std::function<void(std::function<void()>)> schedule;
};

// Whether `optimize` makes models of this op, in which our ops follow each other closely.
bool IsInOptimizedModels(const OpSchema& schema);

// Enough for a run on up to `threads` threads, with any build. The tensors need no data. A compiled
// function keeps this size even if SetIsa later chooses another build.
int64_t WorkspaceBytes(const Op& op, const Tensors& inputs, const Tensors& outputs, int threads);
// The same for the build in use alone, which takes a fraction of the time.
int64_t WorkspaceBytesNow(const Op& op, const Tensors& inputs, const Tensors& outputs, int threads);

// `kept_scratch` is optional: this many bytes for each thread, aligned as a workspace's parts are,
// which the caller passes to one op after another. Each worker's scratch then lies where it lay in
// the op before, and so in that worker's own cache. In a recycled workspace it often lies in
// another core's, and taking it from there can cost a tenth of a model's time.
inline constexpr int64_t kKeptScratchBytes = 4 << 20;
Status Run(const Op& op, const Tensors& inputs, const Tensors& outputs, void* workspace,
           const Threads& threads, void* kept_scratch = nullptr);

// The builds that this machine can run, best first.
std::vector<std::string> SupportedIsas();
// The build in use: the best that TF_BLOCKSPARSE_ISA allows, or an error if it names none.
Status ActiveIsa(std::string& name);
// Chooses one of SupportedIsas(). For tests and benchmarks, while no op is running.
Status SetIsa(const std::string& name);

}  // namespace tfbs::cpu

#endif  // TFBS_CPU_BACKEND_H_
