// A product by packed float32 weights that reads x in place, through a table of pointers, as
// XNNPACK's indirect GEMM does. A convolution's row has a pointer for each tap, and a matrix's row
// has one. Matrices come here only with 16 lanes.
//
// PanelProduct packs the rows and stores partial sums, which with few outputs or few inputs takes
// as long as the multiplication. So here a few rows go through a slice of panels that stays in L2.
// Each panel, or each chunk of a long one, takes one call of the microkernel, and the results go
// from the registers straight to the output.
#include "cpu/kernels/image_parts.h"
#include "cpu/kernels/paired_sums.h"
#include "cpu/kernels/panel_product.h"

namespace tfbs::cpu::TFBS_ISA {
namespace {

constexpr int kDirectRows = kLanes == 4 && kRegisters < 32 ? 3 : DirectProductJob::kMostRows;

class DirectTask {
 public:
  DirectTask(const DirectProductJob& direct, const ImagePart& y, Activation activation, int worker)
      : direct_(direct),
        job_(direct.panels),
        y_(y),
        is_gathered_(job_.patches.gather == Patches::Gather::kElements),
        channels_(ChannelsOfTap()),
        tap_tiles_(CeilDiv(channels_, kTileSide)),
        rows_(direct.rows.of(worker)),
        gathered_(job_.patches.rows.of(worker)),
        activation_(activation) {
    // What the next rows read lies about this far on.
    const int64_t stride = job_.patches.window.geometry.axes[2].stride;
    const bool reads_image = !is_gathered_ || direct.run_taps > 0;
    next_x_ = reads_image ? kDirectRows * stride * job_.patches.window.channels * sizeof(float) : 0;
  }

  // Multiplies some rows by the panels from `begin` to `end`. Meanwhile it prefetches the weights
  // from panel `next` on, which the next task needs.
  void Run(int64_t first_row, int64_t end_row, int64_t begin, int64_t end, int64_t next) {
    end_column_ = Min(end * kTileSide, job_.outputs);
    const int64_t chunks = direct_.chunks, tiles = job_.starts[begin + 1] - job_.starts[begin];
    for (chunk_ = 0; chunk_ < chunks; ++chunk_) {
      const bool is_last = chunk_ + 1 == chunks;
      clamp_ = ActivationAsClamp(is_last ? activation_ : Activation::kNone);
      ahead_ = is_last ? FloatTiles(job_, next)
                       : FloatTiles(job_, begin) + tiles * (chunk_ + 1) / chunks * kTileSize;
      RunChunk(first_row, end_row - first_row, begin, end);
    }
  }

 private:
  void RunChunk(int64_t first_row, int64_t count, int64_t begin, int64_t end) {
    const int64_t calls = CeilDiv(count, kDirectRows);
    // The weights ahead are fetched at the rate that has them all there after the last call. A
    // single call is bound by memory as it is.
    const int64_t bytes =
        (job_.starts[end] - job_.starts[begin]) * int64_t{kTileSize} * sizeof(float);
    ahead_stride_ = bytes / kMostJoined;
    ahead_step_ = calls == 1 ? 0 : CeilDiv(kTileSize * sizeof(float), calls);
    WindowWalk walk(job_.patches.window, first_row);
    for (int64_t call = 0; call < calls; ++call) {
      // The rows are spread evenly, since a call with few takes nearly as long as a full one.
      const int rows = count / calls + (call < count % calls ? 1 : 0);
      FindRows(walk, first_row, rows);
      WithRows<kDirectRows>(rows, first_row, begin, end);
      first_row += rows;
    }
  }

  int64_t ChannelsOfTap() const {
    if (direct_.run_taps > 0) return direct_.run_taps * job_.patches.window.channels;
    return is_gathered_ ? job_.x_stride : job_.patches.window.channels;
  }

  // Points the table at what each tap of the next `count` rows reads.
  TFBS_LOOP void FindRows(WindowWalk& walk, int64_t first, int count) const {
    if (direct_.run_taps > 0) return FindRuns(walk, count);
    if (is_gathered_) {
      GatherElements<float>(job_, walk, count, gathered_);
      for (int row = 0; row < count; ++row) rows_[row] = gathered_ + row * channels_;
      return;
    }
    if (job_.patches.gather == Patches::Gather::kNothing) {
      const float* const x = job_.args.x.as<const float>();
      for (int row = 0; row < count; ++row) rows_[row] = x + (first + row) * channels_;
      return;
    }
    PointAtTaps<kDirectRows>(job_.patches.window, walk, count, job_.args.x.as<const float>(),
                             channels_, direct_.zeros, rows_);
  }

  // The same for runs of taps. Only rows at the image's border are gathered.
  TFBS_INLINE void FindRuns(WindowWalk& walk, int count) const {
    const ImageWindow& window = job_.patches.window;
    const int64_t image_size = window.geometry.Volume(&ConvAxis::input) * window.channels;
    const int64_t taps = window.geometry.taps(), run_taps = direct_.run_taps;
    if (TFBS_MOSTLY(walk.AreInside(count))) {
      const float* const image = job_.args.x.as<const float>() + walk.image() * image_size;
      const int64_t step = window.geometry.axes[2].stride * window.channels;
      const float** entry = rows_;
      for (int64_t tap = 0; tap < taps; tap += run_taps, entry += kDirectRows) {
        const float* const first = image + walk.Position(tap) * window.channels;
        for (int row = 0; row < count; ++row) entry[row] = first + row * step;
      }
      for (int row = 0; row < count; ++row) walk.Next();
      return;
    }
    GatherElements<float>(job_, walk, count, gathered_);
    for (int row = 0; row < count; ++row) {
      const float** entry = rows_ + row;
      for (int64_t tap = 0; tap < taps; tap += run_taps, entry += kDirectRows) {
        *entry = gathered_ + row * job_.x_stride + tap * window.channels;
      }
    }
  }

  // Turns the number of rows into a constant, and runs the microkernel over the panels.
  template <int kRows>
  void WithRows(int rows, int64_t first_row, int64_t begin, int64_t end) {
    if constexpr (kRows > 1) {
      if (rows < kRows) return WithRows<kRows - 1>(rows, first_row, begin, end);
    }
    const int64_t outputs = job_.outputs;
    for (int64_t panel = begin; panel < end;) {
      const int64_t first = panel * kTileSide;
      if constexpr (kPanelVectors == 1) {
        if (job_.panels_are_mostly_lone) {
          Multiply<kRows, 1, true>(first_row, first, Lanes(outputs - first));
          ++panel;
          continue;
        }
        const int joined = CountJoined(panel, end);
        const int last = Lanes(outputs - first - (joined - 1) * kLanes);
        if (joined == 4) Multiply<kRows, 4>(first_row, first, last);
        if (joined == 3) Multiply<kRows, 3>(first_row, first, last);
        if (joined == 2) Multiply<kRows, 2>(first_row, first, last);
        if (joined == 1) Multiply<kRows, 1>(first_row, first, last);
        panel += joined;
      } else {
        const bool is_whole = first + kTileSide <= outputs;
        if (is_whole) Multiply<kRows, kPanelVectors>(first_row, first, Full{});
        for (int64_t column = first; !is_whole && column < outputs; column += kLanes) {
          Multiply<kRows, 1>(first_row, column, Lanes(outputs - column));
        }
        ++panel;
      }
    }
    if (chunk_ + 1 < direct_.chunks) return;
    const int64_t column = begin * kTileSide;
    ActivateAfterClamp(clamp_, job_.slopes, column, y_.data + y_.Index(first_row, column),
                       end_column_ - column, kRows, y_.channels);
  }

  // How many panels from this one on share a microkernel. Five that are alike go as three and two,
  // since a lone panel is bound by its loads.
  int CountJoined(int64_t panel, int64_t end) const {
    const int count = Min<int64_t>(job_.alike[panel], end - panel);
    return count == kMostJoined + 1 ? kMostJoined - 1 : Min(count, kMostJoined);
  }

  // The microkernel: kRows rows of kVectors vectors of outputs, from `column` on. The last vector
  // has `last` lanes. With kInPairs there is one vector, and it takes two inputs at a time.
  template <int kRows, int kVectors, bool kInPairs = false, class Count>
  TFBS_LOOP void Multiply(int64_t first_row, int64_t column, Count last) {
    const auto load = [last](const float* from, int v) {
      return v + 1 < kVectors ? Load(from + v * kLanes) : Load(from + v * kLanes, last);
    };
    const int64_t panel = column / kTileSide, stride = y_.channels;
    const int64_t tiles = job_.starts[panel + 1] - job_.starts[panel];
    const bool has_pieces = direct_.run_taps > 0;
    const int32_t* source = has_pieces ? direct_.piece_sources : job_.sources + job_.starts[panel];
    const int32_t* end = source + (has_pieces ? direct_.pieces : tiles);
    const float* tile = FloatTiles(job_, panel) + column % kTileSide;
    if (direct_.chunks > 1) {
      const int64_t skipped = tiles * chunk_ / direct_.chunks;
      end = source + tiles * (chunk_ + 1) / direct_.chunks;
      source += skipped, tile += skipped * kTileSize;
    }
    // Only the last panel fetches the next rows, which would crowd these out of L1.
    const int64_t next_x = column + kVectors * kLanes < end_column_ ? 0 : next_x_;
    // The distance between two vectors of weights. Joined panels have equally many tiles.
    const int64_t step = kPanelVectors == 1 ? tiles * kTileSize : kLanes;
    const int64_t start = y_.Index(first_row, column);
    // The processor does not prefetch a narrow slice down the rows, so the results' cache lines are
    // fetched here, and arrive while the sums are made. With few inputs the sums are ready before
    // the lines would be, so the lines of the next rows are fetched instead.
    const int64_t later = tiles <= 2 ? kRows * stride : 0;
    const auto fetch = [stride](const float* results) {
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row, results += stride) {
#pragma GCC unroll 4
        for (int i = 0; i < kVectors * kLanes; i += kTileSide) PrefetchToWrite(results + i, 0);
      }
    };
    // The first chunk takes the bias and the residual, which may be in the result's place. Each
    // later one adds the result so far at its end, since one long sum would lose digits.
    const float* const bias = chunk_ == 0 ? job_.args.bias.as<const float>() : nullptr;
    const float* const added = chunk_ == 0 ? job_.residual.as<const float>() : y_.data;
    fetch(y_.data + start + later);
    if (added && added != y_.data) fetch(added + start + later);
    Vec sums[kRows][kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const Vec first = bias ? load(bias + column, v) : Vec{};
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) sums[row][v] = first;
    }
    PairedSums<kRows> paired;
    const float* const* rows = rows_;
    uintptr_t ahead = reinterpret_cast<uintptr_t>(ahead_);
    // Joined panels fetch from each quarter of the weights ahead, which in a chunk is a panel.
    constexpr int kPanels = Max(kVectors / kPanelVectors, 1);
    constexpr int kStreams = kPanels > 1 ? kMostJoined : 1;
    constexpr int64_t kMostAheadBytes = (kPanels > 1 ? 4 : 2) * kCacheLineBytes;
    const int64_t ahead_step = Min(ahead_step_ * kPanels / kStreams, kMostAheadBytes);
    const int64_t ahead_stride = ahead_stride_;
    for (int64_t tap_start = 0; source != end; ++source) {
      for (; *source >= tap_start + tap_tiles_; tap_start += tap_tiles_) rows += kDirectRows;
      const int64_t channel = (*source - tap_start) * kTileSide;
      const float* x[kRows];
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) {
        x[row] = rows[row] + channel;
        asm("" : "+r"(x[row]));  // or each load would add two registers
        Prefetch(x[row], next_x);
      }
      for (int64_t at = 0; at < ahead_step; at += kCacheLineBytes) {
#pragma GCC unroll 4
        for (int i = 0; i < kStreams; ++i) PrefetchToL2(ahead + i * ahead_stride + at);
      }
      ahead += ahead_step;
      const auto add = [&](int input) {
        Vec w[kVectors];
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) w[v] = Load(tile + input * kTileSide + v * step);
#pragma GCC unroll 6
        for (int row = 0; row < kRows; ++row) {
          const Vec in = Splat(x[row][input]);
#pragma GCC unroll 4
          for (int v = 0; v < kVectors; ++v) sums[row][v] = Fma(in, w[v], sums[row][v]);
        }
      };
      const auto add_two = [&](int input) {
        if constexpr (kInPairs) {
          paired.Add(Load(tile + input * kTileSide), Load(tile + (input + 1) * kTileSide),
                     [&](int row) { return x[row] + input; });
        } else {
          add(input);
          add(input + 1);
        }
      };
      if (TFBS_MOSTLY(channel + kTileSide <= channels_)) {
#pragma GCC unroll 8
        for (int input = 0; input < kTileSide; input += 2) add_two(input);
        tile += kTileSize;
      } else {
        for (int input = 0; input < channels_ - channel; ++input) add(input);
        // The next piece starts in the middle of a tile.
        tile += (channels_ - channel) * kTileSide;
      }
    }
    ahead_ = reinterpret_cast<const float*>(ahead);
    if constexpr (kInPairs) {
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) sums[row][0] += paired.Total(row);
    }
    if (added) {
      const float* residual = added + start;
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row, residual += stride) {
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) sums[row][v] += load(residual, v);
      }
    }
    const Vec least = Splat(clamp_.least), most = Splat(clamp_.most);
    float* y = y_.data + start;
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row, y += stride) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const Vec result = Clamp(sums[row][v], least, most);
        v + 1 < kVectors ? Store(y + v * kLanes, result) : Store(y + v * kLanes, result, last);
      }
    }
  }

  const DirectProductJob& direct_;
  const PanelJob& job_;
  const ImagePart y_;       // A residual lies in the same way.
  const bool is_gathered_;  // Then a row has one tap with all the inputs, or one for each run.
  const int64_t channels_, tap_tiles_;
  const float** const rows_;
  float* const gathered_;
  const Activation activation_;
  ActivationAsClamp clamp_{Activation::kNone};
  int64_t next_x_, ahead_step_, ahead_stride_;  // in bytes
  int64_t end_column_, chunk_;
  const float* ahead_;
};

}  // namespace

void DirectProduct(const DirectProductJob& job, int64_t task, int worker) {
  const auto [first_row, end_row, begin, end, next] = job.tasks[task];
  // A product may have several results, and the slice a piece of each.
  for (int64_t panel = begin; panel < end;) {
    const ResultPart part = job.panels.args.PartWith(panel * kTileSide, job.panels.outputs);
    const int64_t part_end = Min(end, CeilDiv(part.first + part.width, kTileSide));
    DirectTask(job, {part.y.as<float>(), 0, part.first, part.width}, part.activation, worker)
        .Run(first_row, end_row, panel, part_end, next);
    panel = part_end;
  }
}

void DirectProductInto(const DirectProductJob& job, const ImagePart& y, int64_t end, int worker) {
  const int64_t begin = y.first_channel / kTileSide;
  const int64_t next = CeilDiv(y.first_channel + y.channels, kTileSide);
  DirectTask(job, y, job.panels.args.activation, worker)
      .Run(y.first_position, end, begin, next, next);
}

}  // namespace tfbs::cpu::TFBS_ISA
