// The direct and the depthwise convolution on a part of an image, for expanded_depthwise.cc, which
// keeps that part in scratch between the two.
#ifndef TFBS_CPU_KERNELS_IMAGE_PARTS_H_
#define TFBS_CPU_KERNELS_IMAGE_PARTS_H_

#include "cpu/kernels/panel_jobs.h"
#include "cpu/simd/simd.h"

namespace tfbs::cpu::TFBS_ISA {

// Some channels of the positions from `first_position` on, which counts those of all images.
struct ImagePart {
  float* data;
  int64_t first_position, first_channel;
  int64_t channels;  // and so the floats from one position to the next

  TFBS_INLINE int64_t Index(int64_t position, int64_t channel) const {
    return (position - first_position) * channels + channel - first_channel;
  }
};

// The results that a worker will write next, which a product prefetches meanwhile. Their memory
// was often another core's in the op before, and takes long to get where the cores share no cache.
struct LaterResults {
  const float* data;
  int64_t positions, stride;
};

// Fills the part up to position `end`. Its first channel must start a panel.
void DirectProductInto(const DirectProductJob& job, const ImagePart& y, int64_t end, int worker);
// The same for an expansion that `is_shallow`.
void ShallowExpansionInto(const PanelJob& job, const ImagePart& y, int64_t end,
                          const LaterResults& later);

// Writes the part's channels of the output positions from `begin` to `end`, which read only it.
void DepthwiseLinesFrom(const ChannelwiseJob& job, const ImagePart& x, int64_t begin, int64_t end,
                        int worker);
// The same for a job that `slides`. The positions must be whole lines.
void Depthwise3x3From(const ChannelwiseArgs& args, const ImagePart& x, int64_t begin, int64_t end);

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_IMAGE_PARTS_H_
