// Parameters and catalog of int8.cu: the product on int8 tiles.
#ifndef TFBS_CUDA_KERNELS_INT8_H_
#define TFBS_CUDA_KERNELS_INT8_H_

#include "core/weights.h"
#include "cuda/kernels/product.h"

namespace tfbs::cuda {

inline constexpr int kInt8Warps = 4, kInt8Threads = 32 * kInt8Warps;
inline constexpr int kInt8Rows = 32;  // of a warp: two mma's, which share the weights

using GpuQuantization = Quantization<32>;

// x after quantisation. A run is one group of inputs, which is two tiles deep. Its words alternate
// between the two, so that one load gives a lane its word of each. A word's bytes are in the order
// of the weights'.
struct QuantizedRows {
  int8_t* values;        // [rows, runs, kGroupSize]
  uint8_t* multipliers;  // [runs, rows], since a warp reads one run of many rows
  float* steps;          // [rows]
  int64_t rows;
  int runs;
};

// A warp takes a row.
struct QuantizeParameters {
  Input x, steps;
  int inputs;
  QuantizedRows result;
};

// A block takes kInt8Rows rows, and a panel for each warp.
struct Int8ProductParameters {
  Lines lines;
  QuantizedRows x;
  GroupIndex groups;
  Input weights, scales;
  Epilogue epilogue;
  bool wide_stores;
};

}  // namespace tfbs::cuda

#define TFBS_INT8_FOR(X, suffix, T)                                           \
  X(int8_quantize_##suffix, QuantizeParameters, kInt8Threads, 1, Quantize<T>) \
  X(int8_product_##suffix, Int8ProductParameters, kInt8Threads, 1, Int8Product<T>)
#define TFBS_INT8_KERNELS(X) TFBS_FOR_DTYPES(TFBS_INT8_FOR, X)

#endif  // TFBS_CUDA_KERNELS_INT8_H_
