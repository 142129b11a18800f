// Parameters and catalogs of the block-sparse products: matmul.cu, conv.cu, sampled.cu (weight
// gradients) and gather.cu. A matmul is a convolution of images that have one position.
#ifndef TFBS_CUDA_KERNELS_PRODUCT_H_
#define TFBS_CUDA_KERNELS_PRODUCT_H_

#include "core/conv_args.h"
#include "core/entries.h"
#include "cuda/kernels/parameters.h"

namespace tfbs::cuda {

template <int M, int N, int DepthBytes, int WarpsM, int WarpsN, int Stages>
struct TileShape {
  static constexpr int kM = M, kN = N, kDepthBytes = DepthBytes, kStages = Stages;
  static constexpr int kWarpsM = WarpsM, kWarpsN = WarpsN, kThreads = 32 * WarpsM * WarpsN;
  // The results take the place of the pipeline.
  static constexpr int kPipelineBytes = Stages * (M + N) * DepthBytes;
  static constexpr int kBytes = kPipelineBytes > 4 * M* N ? kPipelineBytes : 4 * M * N;
  // As many as an H100's shared memory holds, so that registers are not what limits them.
  static constexpr int kBlocks = 224 * 1024 / kBytes < 4 ? 224 * 1024 / kBytes : 4;
};

namespace shapes {
using tall64 = TileShape<256, 64, 128, 4, 1, 2>;
using tall32 = TileShape<256, 32, 64, 4, 1, 4>;
using tall16 = TileShape<256, 16, 64, 4, 1, 3>;
using short32 = TileShape<64, 32, 128, 4, 1, 4>;
using gather32 = TileShape<128, 32, 64, 4, 1, 2>;
}  // namespace shapes

// BlockLines or, if there are terms, GroupLines, which are lines of blocks one input high.
struct Lines {
  const int32_t* starts;
  const BlockEntry* entries;
  const GroupTerm* terms;
  const int32_t* columns;
  const int32_t* output_ids;
  int count, inputs, outputs, out_block;
  Divisor in_block;
  int input_stride, output_stride;  // within a block
  int64_t weights;                  // of one tap
};

// The rows of a product: the positions of one phase, in every image.
struct Rows {
  ConvPhase phase;
  int64_t count;
  Divisor positions[3], image_positions;  // of the phase
  Divisor taps[3], all_taps;              // of the phase, with 1 in place of 0
  int source_positions, result_positions;
  bool has_taps, channels_first;
};

// Some entries of a line. A line that is cut into several leaves each one's sums in its own slot.
struct alignas(16) Segment {
  int32_t line, begin, end;
  int32_t slot;  // negative for a whole line
};

// Where each group starts among the rows, and among the tiles of rows. A last entry gives the end.
struct GroupIndex {
  int64_t *rows, *tiles;  // null if there are no groups
  int64_t count;
};

// One warp. Sizes are cut to the rows that are left, so none can lead out of bounds.
struct IndexGroupsParameters {
  Input sizes;
  int64_t rows;
  int height;  // of a tile
  GroupIndex index;
};

struct Epilogue {
  Activation activation;
  Input bias;
  Output y, preactivation;
};

struct ProductParameters {
  Lines lines;
  Rows rows;
  const Segment* segments;
  int num_segments;
  Input x, weights;
  Epilogue epilogue;
  bool wide_stores;
  float* partials;  // [slots, rows, out_block]
  GroupIndex groups = {};
};

// Finishes the lines that were cut; `lines` holds each one's range of slots.
struct JoinParameters {
  const Segment* lines;
  int64_t num_lines, rows;
  int outputs, out_block;
  const float* partials;
  Epilogue epilogue;
};

// Copies a part of a product's result into its own tensor, with its activation.
struct PartParameters {
  Input whole;
  int64_t rows, outputs, first, width;
  Epilogue epilogue;
};

// Scales the blocks by their gates, and takes those gated to zero out of the segments.
struct GateParameters {
  const Segment* segments;
  const BlockEntry* entries;
  int num_segments;
  int64_t num_blocks, block_size;
  Input gate, blocks;
  Segment* open_segments;
  BlockEntry* open_entries;
  Output scaled;
};

// A block takes a tile of one line's inputs and taps, over one part of the rows.
struct SampledParameters {
  Lines lines;
  Rows rows;
  int64_t tiles, rows_per_part;
  Input a, b;
  Output result;      // [parts, taps, weights]; float32 if they are to be summed
  GroupIndex groups;  // if there are any, they are the parts
};

// After the pipeline, shared memory holds a site for each row of a convolution's tile or, in the
// gathering kernels, a place for each row and each step of depth.
inline constexpr int kSiteBytes = 16, kPlaceBytes = 32;
inline constexpr int kHelperThreads = 256;
inline constexpr int kGateRun = 256;  // weights that a warp scales at a time

}  // namespace tfbs::cuda

// Each row is a tile shape, an arithmetic, its element type, and whether it uses tensor cores.
// These copy 16 bytes at a time. With FMAs, 64 columns gain nothing.
#define TFBS_FOR_WIDE_TILES(ROW, X)     \
  ROW(X, tall64, f16, Half, true)       \
  ROW(X, tall64, bf16, BFloat16, true)  \
  ROW(X, tall64, tf32, float, true)     \
  ROW(X, tall32, f16, Half, true)       \
  ROW(X, tall32, bf16, BFloat16, true)  \
  ROW(X, tall32, tf32, float, true)     \
  ROW(X, tall32, f32, float, false)     \
  ROW(X, tall16, f16, Half, true)       \
  ROW(X, tall16, bf16, BFloat16, true)  \
  ROW(X, tall16, tf32, float, true)     \
  ROW(X, tall16, f32, float, false)     \
  ROW(X, short32, f16, Half, true)      \
  ROW(X, short32, bf16, BFloat16, true) \
  ROW(X, short32, tf32, float, true)    \
  ROW(X, short32, f32, float, false)
// These gather element by element, and take anything. Turing has no bfloat16 tensor cores.
#define TFBS_FOR_GATHERS(ROW, X)         \
  ROW(X, gather32, f16, Half, true)      \
  ROW(X, gather32, bf16, BFloat16, true) \
  ROW(X, gather32, tf32, float, true)    \
  ROW(X, gather32, f32, float, false)    \
  ROW(X, gather32, bf16fma, BFloat16, false)

// The kernels of one row.
#define TFBS_MATMUL_FOR(X, shape, math, T, cores)                                                  \
  X(matmul_##shape##_##math, ProductParameters, shapes::shape::kThreads, shapes::shape::kBlocks,   \
    WideProduct<T, cores, shapes::shape, false, false>)                                            \
  X(matmul_t_##shape##_##math, ProductParameters, shapes::shape::kThreads, shapes::shape::kBlocks, \
    WideProduct<T, cores, shapes::shape, true, false>)
#define TFBS_CONV_FOR(X, shape, math, T, cores)                                                  \
  X(conv_##shape##_##math, ProductParameters, shapes::shape::kThreads, shapes::shape::kBlocks,   \
    WideProduct<T, cores, shapes::shape, false, true>)                                           \
  X(conv_t_##shape##_##math, ProductParameters, shapes::shape::kThreads, shapes::shape::kBlocks, \
    WideProduct<T, cores, shapes::shape, true, true>)
#define TFBS_SAMPLED_FOR(X, shape, math, T, cores)                                                \
  X(sampled_##shape##_##math, SampledParameters, shapes::shape::kThreads, shapes::shape::kBlocks, \
    WideSampled<T, cores, shapes::shape, false>)                                                  \
  X(sampled_conv_##shape##_##math, SampledParameters, shapes::shape::kThreads,                    \
    shapes::shape::kBlocks, WideSampled<T, cores, shapes::shape, true>)
#define TFBS_GATHER_FOR(X, shape, math, T, cores)                                                 \
  X(product_##shape##_##math, ProductParameters, shapes::shape::kThreads, shapes::shape::kBlocks, \
    GatherProduct<T, cores, shapes::shape>)                                                       \
  X(sampled_##shape##_##math, SampledParameters, shapes::shape::kThreads, shapes::shape::kBlocks, \
    GatherSampled<T, cores, shapes::shape>)
#define TFBS_MATMUL_HELPERS_FOR(X, suffix, T)                          \
  X(join_##suffix, JoinParameters, kHelperThreads, 1, JoinSegments<T>) \
  X(part_##suffix, PartParameters, kHelperThreads, 1, TakePart<T>)     \
  X(gate_##suffix, GateParameters, kHelperThreads, 1, ApplyGate<T>)

#define TFBS_MATMUL_KERNELS(X)                \
  TFBS_FOR_WIDE_TILES(TFBS_MATMUL_FOR, X)     \
  TFBS_FOR_DTYPES(TFBS_MATMUL_HELPERS_FOR, X) \
  X(index_groups, IndexGroupsParameters, 32, 1, IndexGroups)
#define TFBS_CONV_KERNELS(X) TFBS_FOR_WIDE_TILES(TFBS_CONV_FOR, X)
#define TFBS_SAMPLED_KERNELS(X) TFBS_FOR_WIDE_TILES(TFBS_SAMPLED_FOR, X)
#define TFBS_GATHER_KERNELS(X) TFBS_FOR_GATHERS(TFBS_GATHER_FOR, X)

#endif  // TFBS_CUDA_KERNELS_PRODUCT_H_
