// Reductions among the threads of a block, always in the same order.
#ifndef TFBS_CUDA_KERNELS_REDUCE_CUH_
#define TFBS_CUDA_KERNELS_REDUCE_CUH_

#include "cuda/kernels/parameters.h"
#include "cuda/kernels/vector.cuh"

namespace tfbs::cuda {

struct Sum {
  TFBS_DEVICE float operator()(float a, float b) const { return a + b; }
};

// Compares bits, which unlike fmaxf lets a NaN win.
struct MaxMagnitude {
  TFBS_DEVICE float operator()(float a, float b) const {
    return __uint_as_float(max(__float_as_uint(a) & 0x7FFFFFFF, __float_as_uint(b) & 0x7FFFFFFF));
  }
};

// Among the lanes that differ only in the bits from `first` up to, but without, `end`.
template <class Combine, int K>
TFBS_DEVICE void ReduceLanes(float (&values)[K], int first, int end) {
#pragma unroll
  for (int bit = 16; bit > 0; bit /= 2) {
    if (bit < first || bit >= end) continue;
#pragma unroll
    for (int k = 0; k < K; ++k) {
      values[k] = Combine()(values[k], __shfl_xor_sync(kAllLanes, values[k], bit));
    }
  }
}

// Among teams of adjacent threads: a power of two up to 32, or whole warps. It uses the first
// kTeamScratchBytes of shared memory, in alternating halves so that one barrier is enough.
class TeamReducer {
 public:
  TFBS_DEVICE explicit TeamReducer(int threads)
      : threads_(threads), first_warp_(threadIdx.x / threads * (threads / 32)) {}

  template <class Combine, int K>
  TFBS_DEVICE void Reduce(float (&values)[K]) {
    ReduceLanes<Combine>(values, 1, threads_);
    if (threads_ <= 32) return;
    const int lane = threadIdx.x % 32;
    float* scratch = reinterpret_cast<float*>(SharedMemory() + half_);
    half_ ^= kTeamScratchBytes / 2;
#pragma unroll
    for (int k = 0; k < K; ++k) {
      if (lane == 0) scratch[16 * k + threadIdx.x / 32] = values[k];
    }
    __syncthreads();
#pragma unroll
    for (int k = 0; k < K; ++k) {
      values[k] = lane % 16 < threads_ / 32 ? scratch[16 * k + first_warp_ + lane % 16] : 0;
    }
    ReduceLanes<Combine>(values, 1, 16);
  }

 private:
  int threads_, first_warp_, half_ = 0;
};

// Among all the threads of a block that are equal modulo `lanes`, a power of two up to 32. It uses
// K floats of shared memory for each thread.
template <class Combine, int K>
TFBS_DEVICE void ReduceStrided(float (&values)[K], int lanes) {
  ReduceLanes<Combine>(values, lanes, 32);
  float* scratch = reinterpret_cast<float*>(SharedMemory());
  __syncthreads();
#pragma unroll
  for (int k = 0; k < K; ++k) scratch[k * blockDim.x + threadIdx.x] = values[k];
  __syncthreads();
#pragma unroll
  for (int k = 0; k < K; ++k) {
    values[k] = 0;
    for (unsigned i = threadIdx.x % 32; i < blockDim.x; i += 32) {
      values[k] = Combine()(values[k], scratch[k * blockDim.x + i]);
    }
  }
}

// The first of this thread's N features; it may lie past the last one.
template <int N>
TFBS_DEVICE int64_t FirstFeature(const ColumnGrid& grid) {
  return (blockIdx.x % grid.blocks_per_part * blockDim.x + threadIdx.x) / grid.lanes * N;
}

// Visits [outer, width, inner] by ColumnGrid. `visit(feature, position, index, sums)` handles N
// adjacent features at one position in [outer, inner]; the sums of a part go to its partial rows.
template <int N, int K, class Visit>
TFBS_DEVICE void SweepColumns(const ColumnGrid& grid, const Visit& visit) {
  const int64_t part = blockIdx.x / grid.blocks_per_part;
  const int64_t feature = FirstFeature<N>(grid);
  const int lane = threadIdx.x % grid.lanes;
  const int64_t end = min((part + 1) * grid.positions_per_part, grid.outer * grid.inner);
  float sums[K][N] = {};
  if (feature < grid.width) {
    int64_t position = part * grid.positions_per_part + lane;
    int64_t inner = position % grid.inner;
    int64_t index = (position / grid.inner * grid.width + feature) * grid.inner + inner;
    for (; position < end; position += grid.lanes) {
      visit(feature, position, index, sums);
      index += grid.lanes, inner += grid.lanes;
      // There are no more lanes than inner positions, so it wraps at most once.
      if (inner >= grid.inner) inner -= grid.inner, index += (grid.width - 1) * grid.inner;
    }
  }
#pragma unroll
  for (int k = 0; k < K; ++k) {
    if (!grid.partials[k]) continue;
    ReduceLanes<Sum>(sums[k], 1, grid.lanes);
    if (feature < grid.width && lane == 0) {
      Store(grid.partials[k] + part * grid.width + feature, sums[k]);
    }
  }
}

}  // namespace tfbs::cuda

#endif  // TFBS_CUDA_KERNELS_REDUCE_CUH_
