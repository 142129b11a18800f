// Parameters and catalog of columns.cu: the small kernels that sum along columns.
#ifndef TFBS_CUDA_KERNELS_COLUMNS_H_
#define TFBS_CUDA_KERNELS_COLUMNS_H_

#include "core/matmul_args.h"
#include "cuda/kernels/product.h"

namespace tfbs::cuda {

inline constexpr int kColumnThreads = 256;

// outputs[k] is the sum of the rows of partials[k], where that is not null. A block takes `lanes`
// adjacent columns.
struct SumPartialsParameters {
  const float* partials[3];
  Output outputs[3];
  int64_t parts, width;
  int lanes;
};

struct EpilogueGradParameters {
  EpilogueGradArgs args;
  ColumnGrid grid;
};

// A block takes 32 adjacent columns of one line. Without dy it is the forward pass.
struct L2NormalizeParameters {
  Lines lines;
  Rows rows;  // of a matmul; the kernel walks the taps itself
  int64_t taps;
  float epsilon;
  Input weights, gain, dy;
  Output result, dgain;
};

}  // namespace tfbs::cuda

#define TFBS_COLUMNS_FOR(X, suffix, T)                                                             \
  X(sum_partials_##suffix, SumPartialsParameters, kColumnThreads, 1, SumPartials<T>)               \
  X(epilogue_grad_streamed_##suffix, EpilogueGradParameters, kColumnThreads, 1,                    \
    EpilogueGrad<T, kWide<T>>)                                                                     \
  X(epilogue_grad_strided_##suffix, EpilogueGradParameters, kColumnThreads, 1, EpilogueGrad<T, 1>) \
  X(l2_normalize_##suffix, L2NormalizeParameters, kColumnThreads, 1, L2Normalize<T>)
#define TFBS_COLUMNS_KERNELS(X) TFBS_FOR_DTYPES(TFBS_COLUMNS_FOR, X)

#endif  // TFBS_CUDA_KERNELS_COLUMNS_H_
