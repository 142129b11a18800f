// A packed float32 3 x 3 convolution by Winograd's method, F(2 x 2, 3 x 3) in Lavin and Gray
// (2016).
//
// The outputs are cut into squares of 2 x 2 positions, each of which reads 4 x 4 positions. Those
// inputs, and the 9 taps of the filter, are each transformed to 16 points. Every point is then a
// matrix product with a row for each square, and a last transform turns the 16 sums into the 4
// outputs. That takes 16 products where the plain way takes 36.
//
// The weights are transformed in every call, a chunk and four points at a time, so they keep their
// format and their size. Larger squares would save more, but an output would then be computed from
// inputs outside its own window, and a huge one there would spoil it.
#include "cpu/kernels/float_format.h"

namespace tfbs::cpu::TFBS_ISA {
namespace {

// The three transforms, along one axis.
TFBS_INLINE void TransformInputs(Vec a, Vec b, Vec c, Vec d, Vec (&points)[4]) {
  points[0] = a - c, points[1] = b + c, points[2] = c - b, points[3] = b - d;
}
TFBS_INLINE void TransformTaps(Vec a, Vec b, Vec c, Vec (&points)[4]) {
  const Vec ends = (a + c) * 0.5f;
  points[0] = a, points[3] = c;
  points[1] = Fma(b, Splat(0.5f), ends), points[2] = Fma(b, Splat(-0.5f), ends);
}
TFBS_INLINE void TransformSums(Vec a, Vec b, Vec c, Vec d, Vec (&outputs)[2]) {
  outputs[0] = a + b + c, outputs[1] = b - c - d;
}

// Goes through the squares of all images in order.
class SquareWalk {
 public:
  TFBS_INLINE SquareWalk(const ConvGeometry& geometry, int64_t first)
      : height_(geometry.axes[1]), width_(geometry.axes[2]) {
    const int64_t across = CeilDiv(width_.output, 2), down = CeilDiv(height_.output, 2);
    left_ = first % across * 2;
    top_ = first / across % down * 2;
    image_ = first / across / down;
  }

  TFBS_INLINE void Next() {
    if ((left_ += 2) < width_.output) return;
    left_ = 0;
    if ((top_ += 2) < height_.output) return;
    top_ = 0;
    ++image_;
  }

  // The position in x of one of the 4 x 4 inputs, or -1 if it lies in the padding.
  TFBS_INLINE int64_t InputAt(int down, int across) const {
    return Position(top_ + down - height_.pad, left_ + across - width_.pad, height_.input,
                    width_.input);
  }
  // The position in y of one of the 2 x 2 outputs, or -1 if the image ends before it.
  TFBS_INLINE int64_t OutputAt(int down, int across) const {
    return Position(top_ + down, left_ + across, height_.output, width_.output);
  }

 private:
  TFBS_INLINE int64_t Position(int64_t line, int64_t place, int64_t lines, int64_t places) const {
    const bool is_inside = line >= 0 && line < lines && place >= 0 && place < places;
    return is_inside ? (image_ * lines + line) * places + place : -1;
  }

  const ConvAxis height_, width_;
  int64_t image_, top_, left_;
};

// One worker's part of one row block.
class WinogradTask {
  static constexpr int kPoints = WinogradJob::kPoints, kTaps = WinogradJob::kTaps;

 public:
  WinogradTask(const WinogradJob& winograd, int64_t block, int worker)
      : winograd_(winograd),
        job_(winograd.panels),
        channels_(job_.patches.window.channels),
        first_(winograd.squares * block / job_.tasks.blocks),
        count_(winograd.squares * (block + 1) / job_.tasks.blocks - first_),
        inputs_(winograd.inputs.of(worker)),
        weights_(winograd.weights.of(worker)),
        sums_(winograd.sums.of(worker)) {}

  // Transforms the inputs of all the block's squares. The rows that pad the block get zeros.
  TFBS_LOOP void Pack() const {
    const int64_t step = winograd_.input_step, tile_step = winograd_.rows * kTileSide;
    SquareWalk walk(job_.patches.window.geometry, first_);
    for (int64_t row = 0; row < PaddedCount(); ++row, walk.Next()) {
      const float* x[4][4];
#pragma GCC unroll 16
      for (int i = 0; i < kPoints; ++i) {
        x[i / 4][i % 4] = Channels(row < count_ ? walk.InputAt(i / 4, i % 4) : -1);
      }
      for (int64_t c = 0; c < channels_; c += kLanes) {
        Vec lines[4][4];
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) {
          Prefetch(x[i][2] + c, 2 * channels_ * sizeof(float));
          Prefetch(x[i][3] + c, 2 * channels_ * sizeof(float));
          TransformInputs(Load(x[i][0] + c), Load(x[i][1] + c), Load(x[i][2] + c),
                          Load(x[i][3] + c), lines[i]);
        }
        float* const to = inputs_ + c / kTileSide * tile_step + row * kTileSide + c % kTileSide;
#pragma GCC unroll 4
        for (int j = 0; j < 4; ++j) {
          Vec points[4];
          TransformInputs(lines[0][j], lines[1][j], lines[2][j], lines[3][j], points);
#pragma GCC unroll 4
          for (int i = 0; i < 4; ++i) Store(to + (4 * i + j) * step, points[i]);
        }
      }
    }
  }

  // Computes the outputs of the panels from `begin` to `end`.
  void Run(int64_t begin, int64_t end) const {
    for (int64_t panel = begin; panel < end;) {
      int joined = 1;
      if constexpr (kMostJoined > 1) {
        const int64_t alike = Min<int64_t>(job_.alike[panel], Min(end - panel, job_.column_panels));
        joined = alike >= 4 ? 4 : alike >= 2 ? 2 : 1;
        if (joined == 4) Multiply<kMostJoined>(panel);
        if (joined == 2) Multiply<Min(2, kMostJoined)>(panel);
      }
      if (joined == 1) Multiply<1>(panel);
      Finish(panel, joined);
      panel += joined;
    }
  }

 private:
  // The microkernel for one row sums in another order, which would make an image's bits depend on
  // its batch.
  static constexpr int kLeastRows = Max(Floats::kHeights[1], 2);

  int64_t PaddedCount() const { return Min(RoundUp(count_, kLeastRows), winograd_.rows); }

  const float* Channels(int64_t position) const {
    return position < 0 ? winograd_.zeros : job_.args.x.as<const float>() + position * channels_;
  }
  int64_t TilesOfTap(int64_t panel) const {
    return (job_.starts[panel + 1] - job_.starts[panel]) / kTaps;
  }

  // Makes one line of four points from `count` tiles, whose taps lie `tap_step` floats apart.
  TFBS_LOOP void TransformWeights(int line, const float* from, int64_t tap_step, int count,
                                  float* to) const {
    const int64_t step = winograd_.weight_step;
    const auto transform = [&](auto combine) {
      for (int i = 0; i < count * kTileSize; i += kLanes) {
        Vec points[4];
        const float* const first = from + i;
        TransformTaps(combine(first), combine(first + tap_step), combine(first + 2 * tap_step),
                      points);
#pragma GCC unroll 4
        for (int j = 0; j < 4; ++j) Store(to + j * step + i, points[j]);
      }
    };
    const int64_t down = 3 * tap_step;
    if (line == 0 || line == 3) {
      // These are the filter's first and last line as they are.
      return transform(
          [at = line == 0 ? 0 : 2 * down](const float* top) { return Load(top + at); });
    }
    const Vec middle = Splat(line == 1 ? 0.5f : -0.5f);
    transform([=](const float* top) {
      return Fma(Load(top + down), middle, (Load(top) + Load(top + 2 * down)) * 0.5f);
    });
  }

  // Makes the sums of all points for kPanels panels with the same tiles.
  template <int kPanels>
  void Multiply(int64_t panel) const {
    // The chunks set the order of the sums, so they must not depend on how many panels are joined.
    const int most = WinogradJob::kMostTiles / Max<int>(job_.column_panels, 2);
    const int64_t tiles = TilesOfTap(panel);
    // A panel with no tile has one empty chunk.
    for (int64_t first = 0; first < Max<int64_t>(tiles, 1); first += most) {
      MultiplyChunk<kPanels>(panel, first, Min<int64_t>(most, tiles - first));
    }
  }

  // Adds the products of `count` tiles of every tap, from tile `first` on.
  template <int kPanels>
  void MultiplyChunk(int64_t panel, int64_t first, int count) const {
    constexpr int kRows = kPanels == 4 ? Floats::kMr / 2 : Floats::kMr;
    constexpr int kTileLines = kTileSize * sizeof(float) / kCacheLineBytes;
    const int64_t tiles = TilesOfTap(panel), rows = PaddedCount();
    MicrokernelArgs m{};
    m.x_tile = winograd_.rows * kTileSide;
    m.staged = true;
    m.sources = job_.sources + job_.starts[panel] + first;
    m.count = count;
    m.accumulate = first > 0;
    // The next chunk is prefetched tap by tap, spread over as many calls as there are.
    const int64_t next = first + count < tiles ? first + count : kPanels * kTaps * tiles;
    m.ahead_line = kCacheLineBytes;
    m.ahead_tile = kTileLines * kCacheLineBytes;
    m.ahead_lines = kTileLines;
    const int64_t calls = kPoints * CeilDiv(rows, kRows);
    while (m.ahead_lines > 1 && 2 * kTaps * kTileLines <= calls * m.ahead_lines) m.ahead_lines /= 2;
    int64_t fetched = 0;  // cache lines of each tile, in all taps together

    for (int point = 0; point < kPoints; ++point) {
      for (int i = 0; i < kPanels; ++i) {
        float* const transformed = weights_ + i * count * kTileSize;
        if (point % 4 == 0) {
          TransformWeights(point / 4, FloatTiles(job_, panel + i) + first * kTileSize,
                           tiles * kTileSize, count, transformed);
        }
        m.weights[i] = transformed + point % 4 * winograd_.weight_step;
      }
      for (int64_t row = 0; row < rows; row += kRows, fetched += m.ahead_lines) {
        const float* const x = inputs_ + point * winograd_.input_step + row * kTileSide;
        m.x = reinterpret_cast<const uint32_t*>(x);
        const bool ends_point = row + kRows >= rows;
        m.next_x = 4 * (ends_point ? winograd_.input_step - row * kTileSide : kRows * kTileSide);
        if (fetched == kTaps * kTileLines) m.ahead_lines = 0;
        const int64_t ahead = (next + fetched / kTileLines * tiles) * m.ahead_tile +
                              fetched % kTileLines * kCacheLineBytes;
        for (int i = 0; i < kPanels; ++i) {
          m.sums[i] = sums_ + point * winograd_.sum_step + (i * winograd_.rows + row) * kTileSide;
          m.ahead[i] = reinterpret_cast<uintptr_t>(FloatTiles(job_, panel + i)) + ahead;
        }
        CallMicrokernel<kRows, kRows / 3, kPanels>(rows - row, m);
      }
    }
  }

  // Calls the smallest microkernel that takes `rows`, of those from kRows down in steps of kStep.
  template <int kRows, int kStep, int kPanels>
  TFBS_INLINE void CallMicrokernel(int64_t rows, const MicrokernelArgs& m) const {
    if constexpr (kRows - kStep > 1) {
      if (rows <= kRows - kStep) return CallMicrokernel<kRows - kStep, kStep, kPanels>(rows, m);
    }
    Floats::Multiply<kRows, kPanels>(job_, m);
  }

  // Turns the sums of some panels into their outputs.
  TFBS_LOOP void Finish(int64_t panel, int panels) const {
    const int64_t outputs = job_.outputs, begin = panel * kTileSide, step = winograd_.sum_step;
    const int64_t columns = Min<int64_t>(panels * kTileSide, outputs - begin);
    const int64_t panel_step = winograd_.rows * kTileSide;
    const ActivationAsClamp clamp(job_.args.activation);
    const float* const bias = job_.args.bias.as<const float>();
    const float* const residual = job_.residual.as<const float>();
    const float* const slopes = job_.slopes.as<const float>();
    float* const y = job_.args.y.as<float>();
    SquareWalk walk(job_.patches.window.geometry, first_);
    for (int64_t row = 0; row < count_; ++row, walk.Next()) {
      int64_t positions[4];
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) positions[i] = walk.OutputAt(i / 2, i % 2);
      for (int64_t c = 0; c < columns; c += kLanes) {
        const int lanes = Lanes(columns - c);
        const float* from = sums_ + c / kTileSide * panel_step + row * kTileSide + c % kTileSide;
        Vec lines[4][2], of_column[2][2];
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i, from += 4 * step) {
          TransformSums(Load(from), Load(from + step), Load(from + 2 * step), Load(from + 3 * step),
                        lines[i]);
        }
#pragma GCC unroll 2
        for (int j = 0; j < 2; ++j) {
          TransformSums(lines[0][j], lines[1][j], lines[2][j], lines[3][j], of_column[j]);
        }
        const Vec total = (of_column[0][0] + of_column[0][1]) + (of_column[1][0] + of_column[1][1]);
        const bool is_finite = Sum(total - total) == 0;
        const Vec added = bias ? Load(bias + begin + c, lanes) : Vec{};
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i) {
          if (positions[i] < 0) continue;
          const int64_t at = positions[i] * outputs + begin + c;
          PrefetchToWrite(y + at, 4 * outputs * sizeof(float));
          Vec z = of_column[i % 2][i / 2];
          if (TFBS_RARELY(!is_finite))
            z = z - z == 0 ? z : PlainSums(walk, i / 2, i % 2, begin + c);
          z += added;
          if (residual) z += Load(residual + at, lanes);
          if (slopes) z = LeakyRelu(z, Load(slopes + begin + c, lanes));
          Store(y + at, Clamp(z, Splat(clamp.least), Splat(clamp.most)), lanes);
        }
      }
      for (int i = 0; i < 4 && clamp.rest != Activation::kNone; ++i) {
        if (positions[i] >= 0)
          ActivateInPlace(clamp.rest, y + positions[i] * outputs + begin, columns);
      }
    }
  }

  // One vector of one output, without the transforms. They subtract inputs from one another, and so
  // can give NaN where the right result is infinite, or overflow where it is finite.
  __attribute__((noinline)) Vec PlainSums(SquareWalk walk, int down, int across,
                                          int64_t column) const {
    const int64_t panel = column / kTileSide, tiles = TilesOfTap(panel);
    const float* weights = FloatTiles(job_, panel) + column % kTileSide;
    Vec sum = {};
    for (int tap = 0; tap < kTaps; ++tap) {
      const float* const x = Channels(walk.InputAt(down + tap / 3, across + tap % 3));
      for (int64_t tile = 0; tile < tiles; ++tile) {
        const float* const inputs = x + job_.sources[job_.starts[panel] + tile] * kTileSide;
        for (int i = 0; i < kTileSide; ++i, weights += kTileSide) {
          sum = Fma(Splat(inputs[i]), Load(weights), sum);
        }
      }
    }
    return sum;
  }

  const WinogradJob& winograd_;
  const PanelJob& job_;
  const int64_t channels_;
  const int64_t first_, count_;  // of the block's squares
  float *const inputs_, *const weights_, *const sums_;
};

}  // namespace

void Winograd(const WinogradJob& job, int64_t index, int worker) {
  const RowTasks::Task task = job.panels.tasks[index];
  PackAndRun(job.panels, WinogradTask(job, task.block, worker), task, worker);
}

}  // namespace tfbs::cpu::TFBS_ISA
