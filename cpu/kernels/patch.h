// The part of an image that a box of result positions reads: float32, channels-last and padded with
// zeros. Every tap of every position is then a fixed distance away, whatever the geometry.
#ifndef TFBS_CPU_KERNELS_PATCH_H_
#define TFBS_CPU_KERNELS_PATCH_H_

#include "cpu/kernels/conv_jobs.h"
#include "cpu/kernels/tile.h"

namespace tfbs::cpu::TFBS_ISA {

// The distances between the elements of a tensor of images.
struct ImageSteps {
  ImageSteps(const ConvPhase& phase, int32_t PhaseAxis::* size, int64_t channels, bool first);

  int64_t axes[4], channel;
};

// A box is rows of positions along the last axis.
class Patch {
 public:
  struct Row {
    int64_t slot;    // where its first position starts in the patch
    int64_t result;  // and in the result
  };
  struct Tap {
    int64_t slot;    // how far it is from the start of a position
    int64_t filter;  // its index in the filters
  };

  Patch(const ConvGeometry& geometry, const ConvPhase& phase, const Boxes& boxes, int64_t box,
        const Strips& strips);

  void Fill(Input source, float* patch) const;

  int64_t rows() const { return sides_[0] * sides_[1] * sides_[2]; }
  int64_t width() const { return sides_[3]; }
  int64_t taps() const;
  void ListRows(Row* rows) const;
  Tap tap(int64_t index) const;

  // From one position of a row to the next.
  int64_t slot_step() const { return axes_[2].position_step * steps_[3]; }
  int64_t result_step() const { return phase_.axes[2].step * result_.axes[3]; }
  int64_t result_channel_step() const { return result_.channel; }

 private:
  int64_t Source(int axis, int64_t slot) const;
  void FillRow(Input source, int64_t start, bool inside, float* row) const;

  const ConvPhase phase_;
  const ImageSteps source_, result_;
  const int64_t channels_;
  int64_t first_[4], sides_[4];
  PatchAxis axes_[3];
  int64_t steps_[4];  // of the patch
};

// Runs a product on `width` lanes, which may be more than the tile routine takes at once.
void MultiplyStrip(TileProduct product, int64_t width);

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_PATCH_H_
