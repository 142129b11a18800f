#include "cuda/kernels/activation.cuh"
#include "cuda/kernels/columns.h"
#include "cuda/kernels/indexing.cuh"
#include "cuda/kernels/reduce.cuh"

namespace tfbs::cuda {

template <class T>
TFBS_DEVICE void SumPartials(const SumPartialsParameters& p) {
  const int64_t column = int64_t{blockIdx.x} * p.lanes + threadIdx.x % p.lanes;
  const int first = threadIdx.x / p.lanes, step = blockDim.x / p.lanes;
  float sums[3] = {};
  if (column < p.width) {
#pragma unroll 4
    for (int64_t part = first; part < p.parts; part += step) {
#pragma unroll
      for (int k = 0; k < 3; ++k) {
        if (p.partials[k]) sums[k] += p.partials[k][part * p.width + column];
      }
    }
  }
  if (step > 1) ReduceStrided<Sum>(sums, p.lanes);
#pragma unroll
  for (int k = 0; k < 3; ++k) {
    if (p.partials[k] && first == 0 && column < p.width) StoreOne<T>(p.outputs[k], column, sums[k]);
  }
}

template <class T, int N>
TFBS_DEVICE void EpilogueGrad(const EpilogueGradParameters& p) {
  const EpilogueGradArgs& a = p.args;
  SweepColumns<N, 1>(p.grid, [&](int64_t, int64_t, int64_t index, auto& sums) {
    float dz[N], saved[N];
    Load(a.dy.as<const T>() + index, dz);
    if (a.dz) {
      Load(a.saved.as<const T>() + index, saved);
#pragma unroll
      for (int i = 0; i < N; ++i) dz[i] = ActivationGrad(a.activation, saved[i], dz[i]);
      Store(a.dz.as<T>() + index, dz);
    }
#pragma unroll
    for (int i = 0; i < N; ++i) sums[0][i] += dz[i];
  });
}

template <class T>
TFBS_DEVICE void L2Normalize(const L2NormalizeParameters& p) {
  const int strips = CeilDiv(p.lines.out_block, 32), line = blockIdx.x / strips;
  const int column = threadIdx.x % 32;
  const Segment whole{line, p.lines.starts[line], p.lines.starts[line + 1], -1};
  const AnyStrip strip(p.lines, p.rows, whole, blockIdx.x % strips * 32);
  const int output = strip.OutputAt(column);
  const bool exists = output >= 0;
  // Calls visit(index, inside) for this thread's weights; those not inside overhang the matrix.
  const auto for_each = [&](const auto& visit) {
    if (!strip.HasWeights(column)) return;
    for (int k = threadIdx.x / 32; k < strip.depth; k += kColumnThreads / 32) {
      const Term term = strip[k];
      for (int64_t tap = 0; tap < p.taps; ++tap) {
        visit(tap * p.lines.weights + strip.Weight(term, column), exists && strip.Reads(term));
      }
    }
  };

  float sums[2] = {};  // of w^2 and w * dy
  for_each([&](int64_t index, bool inside) {
    if (!inside) return;
    const float w = LoadOne<T>(p.weights, index);
    sums[0] += w * w;
    if (p.dy) sums[1] += w * LoadOne<T>(p.dy, index);
  });
  ReduceStrided<Sum>(sums, 32);
  const bool floored = sums[0] < p.epsilon;
  const float inverse = rsqrtf(floored ? p.epsilon : sums[0]);
  const float scale = exists && p.gain ? LoadOne<T>(p.gain, output) * inverse : inverse;
  const float projection = floored ? 0 : sums[1] * inverse * inverse;
  if (p.dgain && exists && threadIdx.x < 32) {
    StoreOne<T>(p.dgain, output, strip.depth > 0 ? sums[1] * inverse : 0);
  }
  for_each([&](int64_t index, bool inside) {
    float value = 0;
    if (inside) {
      const float w = LoadOne<T>(p.weights, index);
      value = scale * (p.dy ? LoadOne<T>(p.dy, index) - w * projection : w);
    }
    StoreOne<T>(p.result, index, value);
  });
}

template <class T>
TFBS_DEVICE void Transpose(const TransposeParameters& p) {
  constexpr int kSide = kTransposeSide;
  auto* square =
      reinterpret_cast<uint32_t (*)[kSide + 1]>(SharedMemory());  // padded, for the banks
  const unsigned across = (p.columns + kSide - 1) / kSide, down = (p.rows + kSide - 1) / kSide;
  const int64_t column = int64_t{blockIdx.x % across} * kSide,
                row = int64_t{blockIdx.x / across % down} * kSide;
  const int64_t matrix = blockIdx.x / across / down * p.rows * p.columns;
  const T* from = p.from.as<const T>() + matrix + row * p.columns + column;
  T* to = p.to.as<T>() + matrix + column * p.rows + row;
  const int lane = threadIdx.x % kSide;
#pragma unroll 4
  for (int i = threadIdx.x / kSide; i < kSide; i += kColumnThreads / kSide) {
    if (row + i < p.rows && column + lane < p.columns) square[i][lane] = from[i * p.columns + lane];
  }
  __syncthreads();
#pragma unroll 4
  for (int i = threadIdx.x / kSide; i < kSide; i += kColumnThreads / kSide) {
    if (column + i < p.columns && row + lane < p.rows) to[i * p.rows + lane] = square[lane][i];
  }
}

TFBS_COLUMNS_KERNELS(TFBS_DEFINE_KERNEL)

}  // namespace tfbs::cuda
