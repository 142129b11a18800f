// Parameters and catalog of columns.cu: the small kernels that sum along columns, or transpose.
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

// [batch, rows, columns] to [batch, columns, rows]. A block takes a square.
struct TransposeParameters {
  Input from;
  Output to;
  int64_t rows, columns;
};
inline constexpr int kTransposeSide = 64,
                     kTransposeBytes = 4 * kTransposeSide * (kTransposeSide + 1);

}  // namespace tfbs::cuda

#define TFBS_COLUMNS_FOR(X, suffix, T)                                                             \
  X(sum_partials_##suffix, SumPartialsParameters, kColumnThreads, 1, SumPartials<T>)               \
  X(epilogue_grad_streamed_##suffix, EpilogueGradParameters, kColumnThreads, 1,                    \
    EpilogueGrad<T, kWide<T>>)                                                                     \
  X(epilogue_grad_strided_##suffix, EpilogueGradParameters, kColumnThreads, 1, EpilogueGrad<T, 1>) \
  X(l2_normalize_##suffix, L2NormalizeParameters, kColumnThreads, 1, L2Normalize<T>)
#define TFBS_COLUMNS_KERNELS(X)                                                \
  TFBS_FOR_DTYPES(TFBS_COLUMNS_FOR, X)                                         \
  X(transpose_16, TransposeParameters, kColumnThreads, 1, Transpose<uint16_t>) \
  X(transpose_32, TransposeParameters, kColumnThreads, 1, Transpose<uint32_t>)

#endif  // TFBS_CUDA_KERNELS_COLUMNS_H_
