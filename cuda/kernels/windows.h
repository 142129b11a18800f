// Parameters and catalog of windows.cu: what packed convolutions need round their product, and
// depthwise convolution, pooling, concatenation and group norm. A thread makes one element.
#ifndef TFBS_CUDA_KERNELS_WINDOWS_H_
#define TFBS_CUDA_KERNELS_WINDOWS_H_

#include "core/group_norm.h"
#include "cuda/kernels/product.h"

namespace tfbs::cuda {

// Writes [rows, taps, channels] for the output positions from `first_row` on.
struct PatchesParameters {
  ConvGeometry geometry;
  int64_t channels, first_row, rows;
  Input x, gains;
  Output patches;
};

// y = activation(y + residual), or a leaky relu of that with a slope for each channel.
struct ConvEpilogueParameters {
  int64_t size, channels;
  Activation activation;
  Input residual, slopes;  // both optional
  Output y;
};

}  // namespace tfbs::cuda

#define TFBS_WINDOWS_FOR(X, suffix, T)                                                   \
  X(patches_##suffix, PatchesParameters, kHelperThreads, 1, TakePatches<T>)              \
  X(image_epilogue_##suffix, ConvEpilogueParameters, kHelperThreads, 1, ConvEpilogue<T>) \
  X(concat_##suffix, ConcatArgs, kHelperThreads, 1, TakeFromParts<T>)                    \
  X(group_moments_##suffix, GroupNormJob, kHelperThreads, 1, FindRunMoments<T>)          \
  X(group_combine_##suffix, GroupNormJob, kHelperThreads, 1, CombineGroup)               \
  X(group_normalize_##suffix, GroupNormJob, kHelperThreads, 1, NormalizeGroups<T>)       \
  X(channelwise_##suffix, ChannelwiseArgs, kHelperThreads, 1, Channelwise<T>)
#define TFBS_WINDOWS_KERNELS(X) TFBS_FOR_DTYPES(TFBS_WINDOWS_FOR, X)

#endif  // TFBS_CUDA_KERNELS_WINDOWS_H_
