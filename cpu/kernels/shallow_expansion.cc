// An expansion by dense float32 weights with few inputs, for 16 lanes.
//
// The direct product sets up a microkernel for every six rows, which with few inputs takes a
// quarter of its time. Here one microkernel goes down all the positions, with its weights in the
// cache. Its sums have the same order, and so the same bits.
#include "cpu/kernels/image_parts.h"
#include "cpu/kernels/panel_product.h"

#if TFBS_LANES == 16
namespace tfbs::cpu::TFBS_ISA {
namespace {

class ShallowExpansion {
  static constexpr int kRows = DirectProductJob::kMostRows;

 public:
  ShallowExpansion(const PanelJob& job, const ImagePart& y, int64_t end)
      : job_(job), y_(y), rows_(end - y.first_position), clamp_(job.args.activation) {}

  // Turns the number of vectors into a constant, and runs the microkernel.
  template <int kVectors>
  void WithVectors() const {
    const int64_t last = y_.channels - (kVectors - 1) * kLanes;
    if constexpr (kVectors > 1) {
      if (last <= 0) return WithVectors<kVectors - 1>();
    }
    last == kLanes ? Multiply<kVectors>(Full{}) : Multiply<kVectors>(Lanes(last));
  }

 private:
  // The last vector has `last` lanes.
  template <int kVectors, class Count>
  TFBS_LOOP void Multiply(Count last) const {
    const int64_t inputs = job_.x_stride, stride = y_.channels, output = y_.first_channel;
    // A dense panel is [inputs, kTileSide], padded to whole tiles.
    const float* const panel = FloatTiles(job_, output / kTileSide);
    const int64_t step = RoundUp(inputs, kTileSide) * kTileSide;
    const float* const x = job_.args.x.as<const float>() + y_.first_position * inputs;
    const float* const bias = job_.args.bias.as<const float>();
    const Vec least = Splat(clamp_.least), most = Splat(clamp_.most);
    for (int64_t next = 0; next < rows_; next += kRows) {
      // The last call goes back over some rows, so that it too has kRows.
      const int64_t first = Min(next, rows_ - kRows);
      Vec sums[kRows][kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const int64_t at = output + v * kLanes;
        Vec start = {};
        if (bias) start = v + 1 < kVectors ? Load(bias + at) : Load(bias + at, last);
#pragma GCC unroll 6
        for (int row = 0; row < kRows; ++row) sums[row][v] = start;
      }
      const float *in = x + first * inputs, *weights = panel;
#pragma GCC unroll 4
      for (int64_t left = inputs; left > 0; --left, ++in, weights += kTileSide) {
        Vec w[kVectors];
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) w[v] = Load(weights + v * step);
#pragma GCC unroll 6
        for (int row = 0; row < kRows; ++row) {
          const Vec value = Splat(in[row * inputs]);
#pragma GCC unroll 4
          for (int v = 0; v < kVectors; ++v) sums[row][v] = Fma(value, w[v], sums[row][v]);
        }
      }
      float* const y = y_.data + first * stride;
#pragma GCC unroll 24
      for (int i = 0; i < kRows * kVectors; ++i) {
        const int row = i / kVectors, v = i % kVectors;
        const Vec result = Clamp(sums[row][v], least, most);
        float* const to = y + row * stride + v * kLanes;
        v + 1 < kVectors ? Store(to, result) : Store(to, result, last);
      }
      ActivateAfterClamp(clamp_, job_.slopes, output, y, stride, kRows, stride);
    }
  }

  const PanelJob& job_;
  const ImagePart y_;
  const int64_t rows_;
  const ActivationAsClamp clamp_;
};

}  // namespace

void ShallowExpansionInto(const PanelJob& job, const ImagePart& y, int64_t end) {
  ShallowExpansion(job, y, end).WithVectors<kMostJoined>();
}

}  // namespace tfbs::cpu::TFBS_ISA
#endif
