// A product by dense float32 weights with few inputs: an expansion, or a network's first
// convolution.
//
// The direct product sets up a microkernel for every six rows, which with few inputs takes a
// quarter of its time. Here one microkernel goes down many rows that lie evenly spaced, with its
// weights in the cache.
#include "cpu/kernels/image_parts.h"
#include "cpu/kernels/panel_product.h"

namespace tfbs::cpu::TFBS_ISA {
namespace {

// Evenly spaced rows of x. Each is `runs` runs of inputs, which are evenly spaced too.
struct ShallowRows {
  const float* x;
  int64_t count, step;
  int64_t runs, run_step, run_inputs;
  LaterResults later;
};

// Writes the outputs of one microkernel, from `output` on. There must be kRows rows at least.
// Without kHasRuns each row is one run.
template <bool kHasRuns>
class ShallowProduct {
  static constexpr int kRows = DirectProductJob::kMostRows;

 public:
  ShallowProduct(const PanelJob& job, const ShallowRows& rows, int64_t output, int64_t outputs,
                 float* y, int64_t y_stride)
      : job_(job),
        rows_(rows),
        output_(output),
        outputs_(outputs),
        y_(y),
        y_stride_(y_stride),
        clamp_(job.args.activation) {}

  // Turns the number of vectors into a constant, and runs the microkernel.
  template <int kVectors>
  void WithVectors() const {
    const int64_t last = outputs_ - (kVectors - 1) * kLanes;
    if constexpr (kVectors > 1) {
      if (last <= 0) return WithVectors<kVectors - 1>();
    }
    last == kLanes ? Multiply<kVectors>(Full{}) : Multiply<kVectors>(Lanes(last));
  }

 private:
  // The last vector has `last` lanes.
  template <int kVectors, class Count>
  TFBS_LOOP void Multiply(Count last) const {
    const ShallowRows rows = rows_;
    const int64_t stride = y_stride_, output = output_;
    // A dense panel is [inputs, kTileSide], padded to whole tiles.
    const float* const panel = FloatTiles(job_, output / kTileSide) + output % kTileSide;
    const int64_t step = RoundUp(job_.x_stride, kTileSide) * kTileSide;
    const float* const bias = job_.args.bias.as<const float>();
    const Vec least = Splat(clamp_.least), most = Splat(clamp_.most);
    LaterResults later = rows.later;
    const int64_t later_step = CeilDiv(later.positions * kRows, rows.count);
    for (int64_t next = 0; next < rows.count; next += kRows) {
      // The last call goes back over some rows, so that it too has kRows.
      const int64_t first = Min(next, rows.count - kRows);
      for (int64_t i = Min(later_step, later.positions); i > 0; --i) {
#pragma GCC unroll 4
        for (int at = 0; at < kVectors * kLanes; at += kTileSide) {
          PrefetchToWrite(later.data + output + at, 0);
        }
        later.data += later.stride, --later.positions;
      }
      Vec sums[kRows][kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const int64_t at = output + v * kLanes;
        Vec start = {};
        if (bias) start = v + 1 < kVectors ? Load(bias + at) : Load(bias + at, last);
#pragma GCC unroll 6
        for (int row = 0; row < kRows; ++row) sums[row][v] = start;
      }
      const float* weights = panel;
      for (int64_t run = 0; run < (kHasRuns ? rows.runs : 1); ++run) {
        const float* in = rows.x + first * rows.step + run * rows.run_step;
#pragma GCC unroll 4
        for (int64_t left = rows.run_inputs; left > 0; --left, ++in, weights += kTileSide) {
          Vec w[kVectors];
#pragma GCC unroll 4
          for (int v = 0; v < kVectors; ++v) {
            w[v] = Load(weights + v / kPanelVectors * step + v % kPanelVectors * kLanes);
          }
#pragma GCC unroll 6
          for (int row = 0; row < kRows; ++row) {
            const Vec value = Splat(in[row * rows.step]);
#pragma GCC unroll 4
            for (int v = 0; v < kVectors; ++v) sums[row][v] = Fma(value, w[v], sums[row][v]);
          }
        }
      }
      float* const y = y_ + first * stride;
#pragma GCC unroll 24
      for (int i = 0; i < kRows * kVectors; ++i) {
        const int row = i / kVectors, v = i % kVectors;
        const Vec result = Clamp(sums[row][v], least, most);
        float* const to = y + row * stride + v * kLanes;
        v + 1 < kVectors ? Store(to, result) : Store(to, result, last);
      }
      ActivateAfterClamp(clamp_, job_.slopes, output, y, outputs_, kRows, stride);
    }
  }

  const PanelJob& job_;
  const ShallowRows rows_;
  const int64_t output_, outputs_;
  float* const y_;
  const int64_t y_stride_;
  const ActivationAsClamp clamp_;
};

// Writes `y.channels` outputs of each row.
template <bool kHasRuns>
void MultiplyShallow(const PanelJob& job, const ShallowRows& rows, const ImagePart& y) {
  constexpr int kVectors = kRegisters == 32 ? 4 : 2;
  for (int64_t first = 0; first < y.channels; first += kVectors * kLanes) {
    const int64_t outputs = Min<int64_t>(kVectors * kLanes, y.channels - first);
    ShallowProduct<kHasRuns>(job, rows, y.first_channel + first, outputs, y.data + first,
                             y.channels)
        .template WithVectors<kVectors>();
  }
}

// Copies the `size` floats of a line from `start` on. Those outside the line are zeros.
TFBS_INLINE void CopyWithPadding(const float* line, int64_t line_size, int64_t start, int64_t size,
                                 float* to) {
  const auto clear = [](float* at, int64_t count) {
    ForVectors(count, [at](int64_t i, auto n) { Store(at + i, Vec{}, n); });
  };
  const int64_t begin = Min(Max<int64_t>(-start, 0), size);
  const int64_t end = Max(Min(line_size - start, size), begin);
  clear(to, begin);
  ForVectors(end - begin, [&](int64_t i, auto n) {
    Store(to + begin + i, Load(line + start + begin + i, n), n);
  });
  clear(to + end, size - end);
}

}  // namespace

void ShallowExpansionInto(const PanelJob& job, const ImagePart& y, int64_t end,
                          const LaterResults& later) {
  const int64_t inputs = job.x_stride;
  const float* const x = job.args.x.as<const float>() + y.first_position * inputs;
  const ShallowRows rows{x, end - y.first_position, inputs, 1, 0, inputs, later};
  MultiplyShallow<false>(job, rows, y);
}

// The lines that the piece reads are first copied with their padding, so that no row is special.
void ShallowConv(const ShallowConvJob& shallow, int64_t task, int worker) {
  const PanelJob& job = shallow.panels;
  const ImageWindow& window = job.patches.window;
  const ConvAxis& axis = window.geometry.axes[2];
  const int64_t line = task / shallow.pieces, piece = task % shallow.pieces;
  const int64_t begin = axis.output * piece / shallow.pieces;
  const int64_t count = axis.output * (piece + 1) / shallow.pieces - begin;
  const int64_t channels = window.channels, runs = window.geometry.taps() / axis.taps;
  const int64_t size = ((count - 1) * axis.stride + axis.taps) * channels;

  const WindowWalk walk(window, line * axis.output + begin);
  const float* const image = job.args.x.as<const float>() +
                             walk.image() * window.geometry.Volume(&ConvAxis::input) * channels;
  float* const copy = shallow.lines.of(worker);
  int64_t copied = 0;
  const auto pad_until = [&](int64_t run) {
    for (; copied < run; ++copied) CopyWithPadding(nullptr, 0, 0, size, copy + copied * size);
  };
  walk.ForLines([&](int64_t tap, int64_t position) {
    pad_until(tap / axis.taps);
    CopyWithPadding(image + (position - walk.start()) * channels, axis.input * channels,
                    walk.start() * channels, size, copy + copied++ * size);
  });
  pad_until(runs);

  float* const y = job.args.y.as<float>() + (line * axis.output + begin) * job.outputs;
  const LaterResults of_next_piece{y + count * job.outputs, count, job.outputs};
  const ShallowRows rows{
      copy, count, axis.stride * channels, runs, size, axis.taps * channels, of_next_piece};
  MultiplyShallow<true>(job, rows, {y, 0, 0, job.outputs});
}

}  // namespace tfbs::cpu::TFBS_ISA
