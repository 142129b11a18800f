// Parameters and catalog of cell.cu: one instruction of a recurrence's cell.
#ifndef TFBS_CUDA_KERNELS_CELL_H_
#define TFBS_CUDA_KERNELS_CELL_H_

#include "core/recurrence_args.h"
#include "cuda/kernels/product.h"

namespace tfbs::cuda {

// A thread makes one of the `size` elements. A kind that only reads copies `first`.
struct CellParameters {
  CellInstruction::Kind kind;
  int64_t size, units;
  CellValue first, second;
  const bool* mask;  // for each row
  float* result;
};

}  // namespace tfbs::cuda

#define TFBS_CELL_KERNELS(X) X(cell, CellParameters, kHelperThreads, 1, RunInstruction)

#endif  // TFBS_CUDA_KERNELS_CELL_H_
