// What the launchers tell the kernels that work on block-sparse weights.
#ifndef TFBS_CPU_KERNELS_MATMUL_JOBS_H_
#define TFBS_CPU_KERNELS_MATMUL_JOBS_H_

#include "core/matmul_args.h"
#include "cpu/kernels/row_tasks.h"
#include "cpu/kernels/strips.h"

namespace tfbs::cpu {

// An array for each worker.
template <class T>
struct Scratch {
  T* data;
  int64_t stride;

  TFBS_INLINE T* of(int worker) const { return data + worker * stride; }
};

// A view of core's BlockLines without std::vector. Kernels must not use the standard library's
// inline code, because the linker could hand one instruction set's copy to every caller.
struct Lines {
  struct Entry {
    int32_t source, block;
  };

  int64_t inputs, outputs, in_block, out_block;
  const int32_t* starts;
  const Entry* entries;
};

// The product on blocks. Each row block of x is multiplied by every line of the weights. A span is
// a range of outputs whose sums are finished and written together. Spans are what RowTasks calls
// columns.
struct MatmulJob {
  // The most inputs and outputs in one call of the tile routine: its operands then stay near L1.
  static constexpr int64_t kMaxDepth = 128, kMaxSpan = 128;

  MatmulArgs args;
  Lines lines;
  bool by_feature;  // x and y are [features, rows], and there is no bias or activation
  bool is_gemv;     // too few rows to fill a vector, so the lanes run along the weights instead
  bool pairs;       // bfloat16 is multiplied as it is, two inputs to a lane
  bool staged;      // the weights are converted, gated or paired on their way to the tile routine
  int64_t tile_rows, block_rows;
  int64_t span;
  RowTasks tasks;
  Scratch<float> x, sums, weights;
  Scratch<int64_t> packed_block;  // which row block the worker has packed
};

// One pass of the sampled product a^T b, over `rows` rows. All workers first pack `a`, in pieces of
// up to kPiece rows of a block. A task then packs one strip of b, and multiplies it by a share of
// the blocks of its column.
struct SampledMatmulJob {
  static constexpr int64_t kPiece = 32;
  static constexpr int64_t kPackRows = 32;  // of a packing task

  SampledMatmulArgs args;
  Lines lines;
  bool pairs;  // bfloat16 is multiplied as it is, two rows to a lane
  int64_t first_row, rows;
  int64_t piece, pieces;  // the height of a piece, and how many a block has
  int64_t strip, strips;  // the width of a strip, and how many a block has
  int64_t shares;
  float* packed_a;  // [block rows, pieces, rows, piece]
  Scratch<float> packed_b;
  float* carried;  // the blocks' sums between passes
};

// A thin layer has so few weights for each feature that copying its rows, as the two jobs above do,
// would take about as long as multiplying them. So these two read and write them in place. They
// take only float32, and whole blocks of whole tiles.
struct ThinMatmulJob {
  static constexpr int kRows = 12;  // of a microkernel, and the fewest of a task

  MatmulArgs args;
  Lines lines;
  int64_t tasks;
  float* transposed;    // for a transposed product, a copy with each block transposed
  const float* blocks;  // that copy, or else the weights
};

// The rows are cut into splits, each with its own sums. A task is a share of one split's lines.
struct ThinSampledMatmulJob {
  SampledMatmulArgs args;
  Lines lines;
  int64_t splits, shares;
  float* sums;  // [splits, weights]
};

// The forward op, or with `dy` its gradient. A task is a strip.
struct L2NormalizeJob {
  Strips strips;
  int64_t taps;
  float epsilon;
  Input weights, gain, dy;
  Output result, dgain;
};

}  // namespace tfbs::cpu

#endif  // TFBS_CPU_KERNELS_MATMUL_JOBS_H_
