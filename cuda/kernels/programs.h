// Parameters and catalog of programs.cu, which runs elementwise programs.
#ifndef TFBS_CUDA_KERNELS_PROGRAMS_H_
#define TFBS_CUDA_KERNELS_PROGRAMS_H_

#include "core/elementwise_args.h"
#include "core/recurrence_args.h"
#include "cuda/kernels/product.h"

namespace tfbs::cuda {

// With these, the values of the longest program fit the shared memory of any GPU.
inline constexpr int kProgramThreads = 128;

// For a cell. A thread makes one of the `size` elements. A kind that only reads copies `first`.
struct CellParameters {
  Instruction::Kind kind;
  int64_t size, units;
  CellValue first, second;
  const bool* mask;  // for each row
  float* result;
};

}  // namespace tfbs::cuda

#define TFBS_PROGRAMS_FOR(X, suffix, T) \
  X(elementwise_##suffix, ElementwiseArgs, kProgramThreads, 1, RunProgram<T>)
#define TFBS_PROGRAMS_KERNELS(X)                             \
  X(cell, CellParameters, kHelperThreads, 1, RunInstruction) \
  TFBS_FOR_DTYPES(TFBS_PROGRAMS_FOR, X)

#endif  // TFBS_CUDA_KERNELS_PROGRAMS_H_
