// What becomes of a tile's sums.
#ifndef TFBS_CUDA_KERNELS_EPILOGUE_CUH_
#define TFBS_CUDA_KERNELS_EPILOGUE_CUH_

#include "cuda/kernels/activation.cuh"
#include "cuda/kernels/indexing.cuh"
#include "cuda/kernels/tile.cuh"

namespace tfbs::cuda {

template <class T, int N>
TFBS_DEVICE void Finish(const Epilogue& epilogue, int64_t index, const float (&bias)[N],
                        float (&values)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] += bias[i];
  if (epilogue.preactivation) Store(epilogue.preactivation.as<T>() + index, values);
  Activate(epilogue.activation, values);
  Store(epilogue.y.as<T>() + index, values);
}

// Writes this thread's N columns, the first of which is `output`; nothing if that is negative.
template <class T, class Tile, int N, bool kImages, class Work>
TFBS_DEVICE void WriteProduct(const ProductParameters& p, const Work& work, const RowRun& run,
                              int output) {
  if (output < 0) return;
  if (work.segment.slot >= 0) {
    float* partials = p.partials + work.column + Tile::template ResultColumn<N>() +
                      (work.segment.slot * p.rows.count + run.first) * p.lines.out_block;
    Tile::template Results<N>(run.size, [&](int64_t row, auto& values) {
      Store(partials + row * p.lines.out_block, values);
    });
    return;
  }
  float bias[N] = {};
  const int64_t own = work.rows.group * p.lines.outputs + output;
  if (p.epilogue.bias) LoadEither<T>(p.epilogue.bias, own, bias);
  Tile::template Results<N>(run.size, [&](int index, auto& values) {
    int64_t at = (run.first + index) * p.lines.outputs + output;
    if constexpr (kImages) {
      const RowRun::Row row = run[index];
      const int positions = p.rows.result_positions;
      at = run.Index(row.image, row.result_position, positions, p.lines.outputs) +
           int64_t{output} * (p.rows.channels_first ? positions : 1);
    }
    Finish<T>(p.epilogue, at, bias, values);
  });
}

// Writes N weight gradients of a term; those that overhang the matrix are zero.
template <class T, int N>
TFBS_DEVICE void WriteSampled(const SampledParameters& p, int64_t part, const Term& term,
                              int64_t weight, bool inside, float (&values)[N]) {
#pragma unroll
  for (float& value : values) value = inside ? value : 0;
  StoreEither<T>(p.result, (part * p.rows.all_taps.value + term.tap) * p.lines.weights + weight,
                 values);
}

}  // namespace tfbs::cuda

#endif  // TFBS_CUDA_KERNELS_EPILOGUE_CUH_
