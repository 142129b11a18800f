// A packed float32 convolution that reads the image in place, through a table of pointers, as
// XNNPACK's indirect GEMM does.
//
// With few outputs or few inputs, packing the rows and storing partial sums, as PanelProduct does,
// would take as long as the multiplication. So here a few rows go through a slice of panels that
// stays in L2. Each panel takes one call of the microkernel, and the results go from the registers
// straight to the output.
#include "cpu/kernels/panel_product.h"

namespace tfbs::cpu::TFBS_ISA {
namespace {

constexpr int kDirectRows = kLanes == 4 && kRegisters < 32 ? 3 : DirectConvJob::kMostRows;

class DirectConvTask {
 public:
  DirectConvTask(const DirectConvJob& direct, int worker)
      : direct_(direct),
        job_(direct.panels),
        is_gathered_(job_.patches.gather == Patches::Gather::kElements),
        channels_(is_gathered_ ? job_.x_stride : job_.patches.window.channels),
        tap_tiles_(CeilDiv(channels_, kTileSide)),
        rows_(direct.rows.of(worker)),
        gathered_(job_.patches.rows.of(worker)),
        clamp_(job_.args.activation) {
    // What the next rows read lies about this far on.
    const int64_t stride = job_.patches.window.geometry.axes[2].stride;
    next_x_ = is_gathered_ ? 0 : kDirectRows * stride * channels_ * sizeof(float);
  }

  // Multiplies some rows by the panels from `begin` to `end`. Meanwhile it prefetches the weights
  // from panel `next` on, which the next task needs.
  void Run(int64_t first_row, int64_t end_row, int64_t begin, int64_t end, int64_t next) {
    const int64_t count = end_row - first_row, calls = CeilDiv(count, kDirectRows);
    end_column_ = Min(end * kTileSide, job_.outputs);
    ahead_ = Tiles(next);
    ahead_step_ = Min<int64_t>(kTileSize * sizeof(float) / calls, 2 * kCacheLineBytes);
    WindowWalk walk(job_.patches.window, first_row);
    for (int64_t call = 0; call < calls; ++call) {
      // The rows are spread evenly, since a call with few takes nearly as long as a full one.
      const int rows = count / calls + (call < count % calls ? 1 : 0);
      FindRows(walk, first_row, rows);
      WithRows<kDirectRows>(rows, first_row, begin, end);
      first_row += rows;
    }
  }

 private:
  const float* Tiles(int64_t panel) const {
    return job_.args.weights.values.as<const float>() + int64_t{job_.starts[panel]} * kTileSize;
  }

  // Points the table at what each tap of the next `count` rows reads.
  TFBS_LOOP void FindRows(WindowWalk& walk, int64_t first, int count) const {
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
    const int64_t image_size = job_.patches.window.geometry.Volume(&ConvAxis::input) * channels_;
    for (int row = 0; row < count; ++row, walk.Next()) {
      const float* const image = job_.args.x.as<const float>() + walk.image() * image_size;
      walk.ForTaps([&](int64_t tap, int64_t position) {
        rows_[tap * kDirectRows + row] =
            position == WindowWalk::kOutside ? direct_.zeros : image + position * channels_;
      });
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
      const int joined = CountAlike(panel, Min(end, outputs / kTileSide));
      if constexpr (kMostJoined > 1) {
        if (joined == 4) Multiply<kRows, 4>(first_row, first, Full{});
        if (joined == 2) Multiply<kRows, 2>(first_row, first, Full{});
      }
      if (joined == 1) Multiply<kRows, kPanelVectors>(first_row, first, Full{});
      for (int64_t column = first; joined == 0 && column < outputs; column += kLanes) {
        Multiply<kRows, 1>(first_row, column, Lanes(outputs - column));
      }
      panel += Max(joined, 1);
    }
    float* y = job_.args.y.as<float>() + first_row * outputs + begin * kTileSide;
    for (int row = 0; row < kRows && clamp_.rest != Activation::kNone; ++row, y += outputs) {
      ActivateInPlace(clamp_.rest, y, end_column_ - begin * kTileSide);
    }
  }

  // How many whole panels from this one on share a microkernel: 0, 1, 2 or 4.
  int CountAlike(int64_t panel, int64_t end) const {
    const int32_t* const starts = job_.starts + panel;
    const int64_t tiles = starts[1] - starts[0];
    const bool is_dense = tiles == CeilDiv(job_.x_stride, kTileSide);
    int count = panel < end ? 1 : 0;
    for (; count > 0 && count < kMostJoined && panel + count < end; ++count) {
      bool is_alike = starts[count + 1] - starts[count] == tiles;
      for (int64_t i = 0; is_alike && !is_dense && i < tiles; ++i) {
        is_alike = job_.sources[starts[0] + i] == job_.sources[starts[count] + i];
      }
      if (!is_alike) break;
    }
    return count == 3 ? 2 : count;
  }

  // The microkernel: kRows rows of kVectors vectors of outputs, from `column` on.
  template <int kRows, int kVectors, class Count>
  TFBS_LOOP void Multiply(int64_t first_row, int64_t column, Count lanes) {
    const int64_t panel = column / kTileSide, outputs = job_.outputs;
    const int32_t* source = job_.sources + job_.starts[panel];
    const int32_t* const end = job_.sources + job_.starts[panel + 1];
    const float* tile = Tiles(panel) + column % kTileSide;
    // Only the last panel fetches the next rows, which would crowd these out of L1.
    const int64_t next_x = column + kVectors * kLanes < end_column_ ? 0 : next_x_;
    // The distance between two vectors of weights. Joined panels have equally many tiles.
    const int64_t step = kPanelVectors == 1 ? (end - source) * kTileSize : kLanes;
    Vec sums[kRows][kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const Vec bias = job_.args.bias
                           ? Load(job_.args.bias.as<const float>() + column + v * kLanes, lanes)
                           : Vec{};
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) sums[row][v] = bias;
    }
    const float* const* rows = rows_;
    uintptr_t ahead = reinterpret_cast<uintptr_t>(ahead_);
    for (int64_t tap_start = 0; source != end; ++source, tile += kTileSize) {
      for (; *source >= tap_start + tap_tiles_; tap_start += tap_tiles_) rows += kDirectRows;
      const int64_t channel = (*source - tap_start) * kTileSide;
      const float* x[kRows];
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) {
        x[row] = rows[row] + channel;
        asm("" : "+r"(x[row]));  // or each load would add two registers
        Prefetch(x[row], next_x);
      }
      PrefetchToL2(ahead);
      PrefetchToL2(ahead + kCacheLineBytes);
      ahead += ahead_step_;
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
      if (TFBS_MOSTLY(channel + kTileSide <= channels_)) {
#pragma GCC unroll 16
        for (int input = 0; input < kTileSide; ++input) add(input);
      } else {
        for (int input = 0; input < channels_ - channel; ++input) add(input);
      }
    }
    ahead_ = reinterpret_cast<const float*>(ahead);
    const int64_t start = first_row * outputs + column;
    if (job_.residual) {
      const float* residual = job_.residual.as<const float>() + start;
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row, residual += outputs) {
        Prefetch(residual, kRows * outputs * sizeof(float));
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) sums[row][v] += Load(residual + v * kLanes, lanes);
      }
    }
    const Vec least = Splat(clamp_.least), most = Splat(clamp_.most);
    float* y = job_.args.y.as<float>() + start;
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row, y += outputs) {
      Prefetch(y, kRows * outputs * sizeof(float));
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v)
        Store(y + v * kLanes, Clamp(sums[row][v], least, most), lanes);
    }
  }

  const DirectConvJob& direct_;
  const PanelJob& job_;
  const bool is_gathered_;  // Then a row has one tap, with all the inputs.
  const int64_t channels_, tap_tiles_;
  const float** const rows_;
  float* const gathered_;
  const ActivationAsClamp clamp_;
  int64_t next_x_, ahead_step_;  // in bytes
  int64_t end_column_;
  const float* ahead_;
};

}  // namespace

void DirectConv(const DirectConvJob& job, int64_t task, int worker) {
  const int64_t rows = job.panels.args.rows, panels = CeilDiv(job.panels.outputs, kTileSide);
  const int64_t slices = CeilDiv(panels, job.slice_panels);
  const int64_t first_row = task / slices * job.task_rows, begin = task % slices * job.slice_panels;
  const int64_t next = (task + 1) % slices * job.slice_panels;
  DirectConvTask(job, worker)
      .Run(first_row, Min(first_row + job.task_rows, rows), begin,
           Min(begin + job.slice_panels, panels), next);
}

}  // namespace tfbs::cpu::TFBS_ISA
