// Cuts panels into chunks that fit L1, and gives them in an order that keeps x in L2.
#ifndef TFBS_CPU_KERNELS_PANEL_WALK_H_
#define TFBS_CPU_KERNELS_PANEL_WALK_H_

#include "cpu/kernels/panel_microkernel.h"

namespace tfbs::cpu::TFBS_ISA {

// Gives the chunks of the panels from `begin` to `end`, a span of panels at a time. Within a span
// it goes in rounds: every panel's first chunk, then every panel's second, and so on. A panel is
// cut into equal chunks of at most `most` tiles.
class PanelWalk {
 public:
  PanelWalk(const PanelJob& job, const RowBlock& block, int64_t begin, int64_t end, int span,
            int most)
      : job_(job), block_(block), end_(end), span_(span), most_(most), begin_(begin), at_(begin) {}

  // False at the end, and the chunk is then as it was. A panel with no tile has one empty chunk.
  bool Next(PanelChunk& chunk) {
    while (begin_ < end_) {
      if (at_ == Min(begin_ + span_, end_)) {
        if (!more_) begin_ = at_;
        round_ = more_ ? round_ + 1 : 0;
        at_ = begin_;
        more_ = false;
        continue;
      }
      const int64_t panel = at_++;
      const int64_t tiles = job_.starts ? job_.starts[panel + 1] - job_.starts[panel]
                                        : CeilDiv(block_.inputs, kTileSide);
      const int64_t rounds = Max<int64_t>(CeilDiv(tiles, most_), 1);
      if (round_ >= rounds) continue;
      const int64_t first = tiles * round_ / rounds;
      const int count = tiles * (round_ + 1) / rounds - first;
      chunk = {panel, first, count, round_ == 0, round_ + 1 == rounds, Address(panel, first)};
      more_ |= !chunk.ends;
      return true;
    }
    return false;
  }

 private:
  const char* Address(int64_t panel, int64_t tile) const {
    const Weights& weights = job_.args.weights;
    const int64_t offset = job_.starts         ? (job_.starts[panel] + tile) * kTileSize
                           : weights.transpose ? (panel * job_.weights_stride + tile) * kTileSide
                                               : (tile * job_.weights_stride + panel) * kTileSide;
    return weights.values.as<const char>() +
           (block_.weights + offset) * SizeOf(weights.values.dtype);
  }

  const PanelJob& job_;
  const RowBlock& block_;
  const int64_t end_;
  const int span_, most_;
  int64_t begin_, at_, round_ = 0;
  bool more_ = false;  // whether some panel of the span needs another round
};

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_PANEL_WALK_H_
