// Parameters and catalogs of attention_resident.cu and attention_chunked.cu.
//
// A block owns a run of queries (forward, and for dquery) or of keys (for dkey and dvalue), and
// walks over the tiles of the other side that the mask leaves.
#ifndef TFBS_CUDA_KERNELS_ATTENTION_H_
#define TFBS_CUDA_KERNELS_ATTENTION_H_

#include "core/visibility.h"
#include "cuda/kernels/parameters.h"

namespace tfbs::cuda {

inline constexpr int kStepRows = 64;  // of the other side, in one step

// What the backward pass knows of kStepRows queries. A probability is
// 2^((score - shift) log2(e) - offset); without a bias the shift is part of the offset.
struct alignas(16) QueryStatistics {
  float offset[kStepRows], shift[kStepRows];
  float delta[kStepRows];  // the sum of output * doutput, less dlogsumexp
};

struct AttentionParameters {
  AttentionGradArgs args;  // the forward pass has only the inputs
  Output output, logsumexp;
  MaskProgram mask;
  KeySummary* summaries;
  QueryStatistics* statistics;  // [batch, heads, query tiles]
  bool aligned;                 // every head can be copied 16 bytes at a time
  int tiles;                    // runs of its own side that a head has
  int slices;                   // blocks that share the result's columns
  int splits = 1;               // blocks that share the keys, in the forward pass
  float* partials;  // if several do, [batch, heads, queries, splits]: the largest score, total and
                    // sums
};

// After an engine's own shared memory come two stages of mask words, one a thread, and statistics.
// Without those, heads of 128 fit the 99 kB of compute capabilities 8.6, 8.9 and 12.
TFBS_INLINE constexpr int WalkBytes(int threads, bool has_statistics) {
  return 2 * (4 * threads + has_statistics * sizeof(QueryStatistics));
}

// `operands` is the number of tensors on the block's own side: 1 forward, 2 backward.
TFBS_INLINE constexpr int ResidentBytes(int size, int rows, int operands) {
  return 2 * size * (operands * rows + 4 * kStepRows);
}
TFBS_INLINE constexpr int ChunkedBytes(int element) { return 2 * kStepRows * kStepRows * element; }

inline constexpr int kForwardRows = 128, kBackwardRows = 64;  // of the resident kernels
inline constexpr int kPrepareThreads = 256;

}  // namespace tfbs::cuda

#define TFBS_RESIDENT_SIZE(X, size, suffix, T)                                                     \
  X(attention_resident##size##_##suffix, AttentionParameters, 2 * kForwardRows, 128 / size,        \
    Forward<ResidentEngine<T, size, kForwardRows, 1>>)                                             \
  X(attention_dq_resident##size##_##suffix, AttentionParameters, 2 * kBackwardRows, 2 + 64 / size, \
    QueryGrad<ResidentEngine<T, size, kBackwardRows, 2>>)                                          \
  X(attention_dkv_resident##size##_##suffix, AttentionParameters, 2 * kBackwardRows, 2,            \
    KeyValueGrad<ResidentEngine<T, size, kBackwardRows, 2>>)
#define TFBS_RESIDENT_FOR(X, suffix, T) \
  TFBS_RESIDENT_SIZE(X, 64, suffix, T) TFBS_RESIDENT_SIZE(X, 128, suffix, T)
#define TFBS_PREPARE_FOR(X, suffix, T)                                                         \
  X(attention_prepare_##suffix, AttentionParameters, kPrepareThreads, 1, PrepareStatistics<T>) \
  X(attention_merge_##suffix, AttentionParameters, kPrepareThreads, 1, MergeSplits<T>)
#define TFBS_ATTENTION_RESIDENT_KERNELS(X)                                       \
  TFBS_FOR_16_BITS(TFBS_RESIDENT_FOR, X)                                         \
  TFBS_FOR_DTYPES(TFBS_PREPARE_FOR, X)                                           \
  X(attention_summarize, AttentionParameters, kPrepareThreads, 1, SummarizeKeys) \
  X(attention_index_mask, DynamicMask, kPrepareThreads, 1, PrepareDynamicMask)

#define TFBS_CHUNKED_FOR(X, math, T, cores)                                                       \
  X(attention_chunked_##math, AttentionParameters, 128, 2, Forward<ChunkedEngine<T, cores>>)      \
  X(attention_dq_chunked_##math, AttentionParameters, 128, 2, QueryGrad<ChunkedEngine<T, cores>>) \
  X(attention_dkv_chunked_##math, AttentionParameters, 128, 2,                                    \
    KeyValueGrad<ChunkedEngine<T, cores>>)                                                        \
  X(attention_dbias_chunked_##math, AttentionParameters, 128, 2, BiasGrad<ChunkedEngine<T, cores>>)
#define TFBS_ATTENTION_CHUNKED_KERNELS(X) \
  TFBS_CHUNKED_FOR(X, f32, float, false)  \
  TFBS_CHUNKED_FOR(X, tf32, float, true)  \
  TFBS_CHUNKED_FOR(X, f16, Half, true)    \
  TFBS_CHUNKED_FOR(X, bf16, BFloat16, true) TFBS_CHUNKED_FOR(X, bf16fma, BFloat16, false)

#endif  // TFBS_CUDA_KERNELS_ATTENTION_H_
