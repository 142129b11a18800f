// A Build is the table of all kernels as compiled for one instruction set. The launchers, which are
// compiled only once, call the kernels through it.
#ifndef TFBS_CPU_KERNELS_BUILD_H_
#define TFBS_CPU_KERNELS_BUILD_H_

#include "cpu/kernels/attention_jobs.h"
#include "cpu/kernels/conv_jobs.h"
#include "cpu/kernels/matmul_jobs.h"
#include "cpu/kernels/panel_jobs.h"
#include "cpu/kernels/sweep_jobs.h"

// X(name, job): every kernel is `void name(const job&, int64_t task, int worker)`.
#define TFBS_CPU_KERNELS(X)                  \
  X(Matmul, MatmulJob)                       \
  X(PackSampled, SampledMatmulJob)           \
  X(SampledMatmul, SampledMatmulJob)         \
  X(TransposeBlocks, ThinMatmulJob)          \
  X(ThinMatmul, ThinMatmulJob)               \
  X(ThinSampledMatmul, ThinSampledMatmulJob) \
  X(Conv, ConvJob)                           \
  X(ConvFilterGrad, ConvFilterGradJob)       \
  X(DirectProduct, DirectProductJob)         \
  X(ShallowConv, ShallowConvJob)             \
  X(Winograd, WinogradJob)                   \
  X(ImagePeaks, ImagePeaksJob)               \
  X(Channelwise, ChannelwiseJob)             \
  X(DepthwiseLines, ChannelwiseJob)          \
  X(ExpandedDepthwise, ExpandedDepthwiseJob) \
  X(ImageMean, ChannelwiseJob)               \
  X(RunMoments, GroupNormJob)                \
  X(NormalizeRun, GroupNormJob)              \
  X(Cell, RecurrenceStep)                    \
  X(Elementwise, ElementwiseJob)             \
  X(L2Normalize, L2NormalizeJob)             \
  X(EpilogueGrad, EpilogueGradJob)           \
  X(StageParameter, StageParameterJob)       \
  X(Norm, NormJob)                           \
  X(NormGrad, NormGradJob)                   \
  X(Attention, AttentionJob)                 \
  X(MergeAttention, AttentionJob)            \
  X(PrepareAttentionGrad, AttentionGradJob)  \
  X(AttentionGrad, AttentionGradJob)         \
  X(RoundSums, RoundSumsJob)                 \
  X(SumPartials, Partials)

namespace tfbs::cpu {

template <class Job>
using Kernel = void(const Job& job, int64_t task, int worker);

// The packed product for one weight format, and the sizes that the launcher must plan for.
struct PanelKernel {
  Kernel<PanelJob>* run;
  Kernel<PanelJob>* pack_image;  // null if it takes no convolutions
  int mr;                        // the most rows of a microkernel
  int row_unit;                  // row blocks are cut at, and padded to, multiples of this
  int joined;                    // the most panels of a microkernel
  int x_words;                   // the 32-bit words that a row of packed x takes for one tile
  int x_tiles;                   // packed x is padded to a multiple of this many tiles
  int block_rows;                // the most rows in a row block
};

// The two steps of int8_direct.h.
struct DirectInt8Kernels {
  Kernel<DirectInt8Job>* quantize_images;
  Kernel<DirectInt8Job>* multiply;
};

struct Int8Kernels {
  // For an x that must be quantised first, and for one that is int8 already.
  PanelKernel float_rows, int8_rows;
  const DirectInt8Kernels* direct;  // for groups of one tile and of two; null in most builds
};

struct AmxKernels {
  PanelKernel int8, bfloat16;
};

struct Build {
  const char* name;
  int lanes;       // float32 elements in a vector
  int tile_lanes;  // the most lanes that the tile routine takes at once
  bool has_pairs;  // the tile routine can multiply pairs of bfloat16
  const PanelKernel* floats;
  const PanelKernel* slabs;  // may be run only with 16 lanes
  const Int8Kernels* int8;

#define TFBS_MEMBER(name, Job) Kernel<Job>* name;
  TFBS_CPU_KERNELS(TFBS_MEMBER)
#undef TFBS_MEMBER

  const AmxKernels* amx = nullptr;
};

#ifdef TFBS_ISA
namespace TFBS_ISA {
#define TFBS_DECLARE(name, Job) Kernel<Job> name;
TFBS_CPU_KERNELS(TFBS_DECLARE)
#undef TFBS_DECLARE
extern const PanelKernel kFloatPanels, kSlabs;
extern const Int8Kernels kInt8Panels;
}  // namespace TFBS_ISA
#endif

}  // namespace tfbs::cpu

#endif  // TFBS_CPU_KERNELS_BUILD_H_
