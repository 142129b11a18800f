// The CUDA back end, as its entry points see it. It needs no CUDA header.
#ifndef TFBS_CUDA_BACKEND_H_
#define TFBS_CUDA_BACKEND_H_

#include <string>
#include <vector>

#include "core/op.h"

namespace tfbs::cuda {

struct Stream {
  void* handle;     // a CUstream
  bool allow_tf32;  // float32 products may round their operands to TF32
};

// The same for every GPU, so it can be asked while XLA compiles. The tensors need no data.
int64_t WorkspaceBytes(const Op& op, const Tensors& inputs, const Tensors& outputs);

// Queues the op. The first call with a plan or a kernel in a context loads it and waits for that,
// so a call is not safe to capture in a CUDA graph.
Status Run(const Op& op, const Tensors& inputs, const Tensors& outputs, void* workspace,
           const Stream& stream);

// Overrides of the launchers' choices, for checks and sweeps. Set it while no op is running.
struct Tuning {
  std::string tile;         // the shape of a product's tile, wherever that can serve
  int splits = 0;           // of a decoding step's keys, and of a weight gradient's rows
  int multiprocessors = 0;  // to pretend that the GPU has
};
Tuning& GetTuning();

// The targets that are embedded, such as "sm_90" and "compute_80"; empty if CUDA is turned off.
std::vector<std::string> Architectures();

}  // namespace tfbs::cuda

#endif  // TFBS_CUDA_BACKEND_H_
