// Parameters and catalogs of norm_forward.cu and norm_backward.cu.
#ifndef TFBS_CUDA_KERNELS_NORM_H_
#define TFBS_CUDA_KERNELS_NORM_H_

#include "core/norm_args.h"
#include "cuda/kernels/parameters.h"

namespace tfbs::cuda {

inline constexpr int kNormThreads = 512;

// Rows that live in registers. A block keeps to one group, whose parameters it holds in shared
// memory, and each of its teams of threads takes one row at a time.
struct ResidentGrid {
  int team;      // threads a row
  int capacity;  // floats that each parameter takes in shared memory
  int blocks_per_group, rounds;
  uint32_t rows, row_step;  // over all groups
  int64_t stride;           // elements from a team's row to its next
};

// Rows that are read again for each pass. A block takes `lanes` adjacent inner positions.
struct StreamedGrid {
  int lanes;
};

template <class Grid>
struct NormParameters {
  NormArgs args;
  Grid grid;
};

struct ResidentGradParameters {
  NormGradArgs args;
  ResidentGrid grid;
  float* partials[3];  // of dgamma, dbeta and dbias; each [blocks_per_group, groups, width] or null
};

// Streamed rows take two kernels. The first leaves three means for each row, and the second walks
// down the columns.
struct StreamedGradParameters {
  NormGradArgs args;
  StreamedGrid grid;
  ColumnGrid columns;
  float* means;  // [outer, inner, groups, 3]
};

}  // namespace tfbs::cuda

// A resident kernel is named for the elements that one thread holds. "plain" has gamma and beta
// alone, "fused" has every stage, and "ragged" has every stage and needs no alignment.
#define TFBS_NORM_FORWARD_FOR(X, suffix, T)                                \
  X(norm_plain8_##suffix, NormParameters<ResidentGrid>, kNormThreads, 3,   \
    NormResident<T, kWide<T>, 8, false>)                                   \
  X(norm_plain32_##suffix, NormParameters<ResidentGrid>, kNormThreads, 2,  \
    NormResident<T, kWide<T>, 32, false>)                                  \
  X(norm_fused16_##suffix, NormParameters<ResidentGrid>, kNormThreads, 2,  \
    NormResident<T, kWide<T>, 16, true>)                                   \
  X(norm_fused32_##suffix, NormParameters<ResidentGrid>, kNormThreads, 1,  \
    NormResident<T, kWide<T>, 32, true>)                                   \
  X(norm_ragged8_##suffix, NormParameters<ResidentGrid>, kNormThreads, 2,  \
    NormResident<T, 1, 8, true>)                                           \
  X(norm_streamed_##suffix, NormParameters<StreamedGrid>, kNormThreads, 2, \
    NormStreamed<T, kWide<T>>)                                             \
  X(norm_strided_##suffix, NormParameters<StreamedGrid>, kNormThreads, 2, NormStreamed<T, 1>)
#define TFBS_NORM_FORWARD_KERNELS(X) TFBS_FOR_DTYPES(TFBS_NORM_FORWARD_FOR, X)

#define TFBS_NORM_BACKWARD_FOR(X, suffix, T)                                                       \
  X(norm_grad_plain8_##suffix, ResidentGradParameters, kNormThreads, 2,                            \
    GradResident<T, kWide<T>, 8, false>)                                                           \
  X(norm_grad_plain16_##suffix, ResidentGradParameters, kNormThreads, 1,                           \
    GradResident<T, kWide<T>, 16, false>)                                                          \
  X(norm_grad_fused16_##suffix, ResidentGradParameters, kNormThreads, 1,                           \
    GradResident<T, kWide<T>, 16, true>)                                                           \
  X(norm_grad_ragged8_##suffix, ResidentGradParameters, kNormThreads, 1,                           \
    GradResident<T, 1, 8, true>)                                                                   \
  X(norm_grad_means_streamed_##suffix, StreamedGradParameters, kNormThreads, 2,                    \
    GradMeans<T, kWide<T>>)                                                                        \
  X(norm_grad_means_strided_##suffix, StreamedGradParameters, kNormThreads, 2, GradMeans<T, 1>)    \
  X(norm_grad_columns_streamed_##suffix, StreamedGradParameters, 256, 2, GradColumns<T, kWide<T>>) \
  X(norm_grad_columns_strided_##suffix, StreamedGradParameters, 256, 2, GradColumns<T, 1>)
// Only 16-bit rows leave room for the sums of 32 features a thread.
#define TFBS_NORM_BACKWARD_WIDE_FOR(X, suffix, T)                        \
  X(norm_grad_plain32_##suffix, ResidentGradParameters, kNormThreads, 1, \
    GradResident<T, kWide<T>, 32, false>)
#define TFBS_NORM_BACKWARD_KERNELS(X) \
  TFBS_FOR_DTYPES(TFBS_NORM_BACKWARD_FOR, X) TFBS_FOR_16_BITS(TFBS_NORM_BACKWARD_WIDE_FOR, X)

#endif  // TFBS_CUDA_KERNELS_NORM_H_
