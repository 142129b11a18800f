// The variant of int8_direct.h for lone panels, as in a sparse layout with blocks of 16.
//
// There each broadcast of x feeds one product. Here the rows of a microkernel are neighbours on a
// line, and the filter has three taps along it with the same tiles. So one broadcast feeds the
// products of three rows.
#ifndef TFBS_CPU_KERNELS_INT8_LINES_H_
#define TFBS_CPU_KERNELS_INT8_LINES_H_

#include "cpu/kernels/int8_direct_epilogue.h"
#include "cpu/kernels/panel_product.h"
#include "cpu/simd/dot.h"

namespace tfbs::cpu::TFBS_ISA {

class Int8LinesTask {
  using Record = GroupRecord<1>;
  static constexpr int kTaps = DirectInt8Job::kLineTaps, kMostRows = DirectInt8Job::kMostLineRows;
  static constexpr int kMostPositions = kMostRows + kTaps - 1;

 public:
  Int8LinesTask(const DirectInt8Job& direct, const DirectTasks::Task& task, int worker)
      : direct_(direct),
        job_(direct.panels),
        task_(task),
        lines_(job_.patches.window.geometry.taps() / kTaps),
        table_(reinterpret_cast<const Record**>(direct.table.of(worker))),
        epilogue_(job_) {}

  void Run() {
    // The next task's weights are fetched at the rate that has them all there after the last call.
    ahead_ = reinterpret_cast<uintptr_t>(Int8Tiles(job_, task_.next_panel));
    ahead_step_ = CeilDiv(kTaps * kTileSize * kMostRows, task_.end_row - task_.first_row);
    WindowWalk walk(job_.patches.window, task_.first_row);
    for (int64_t first = task_.first_row; first < task_.end_row;) {
      const int64_t left = Min(walk.LeftInLine(), task_.end_row - first);
      const int rows = left / CeilDiv(left, kMostRows);
      FindPositions(walk);
      WithRows<kMostRows>(rows, first);
      epilogue_.FinishRows(first, rows, task_);
      for (int row = 0; row < rows; ++row, ++first) walk.Next();
    }
  }

 private:
  // Points the table at the positions that each line of taps reads for the next rows.
  TFBS_LOOP void FindPositions(const WindowWalk& walk) const {
    const ImageWindow& window = job_.patches.window;
    const int64_t tiles = window.channels / kTileSide, width = window.geometry.axes[2].input;
    const int64_t image = walk.image() * window.geometry.Volume(&ConvAxis::input);
    const Record* const images = reinterpret_cast<const Record*>(direct_.images);
    const Record** const table = table_;
    const Record* const zeros = reinterpret_cast<const Record*>(direct_.zeros);
    for (int64_t i = 0, count = lines_ * kMostPositions; i < count; ++i) table[i] = zeros;
    const int64_t begin = Max<int64_t>(-walk.start(), 0);
    const int64_t end = Min<int64_t>(width - walk.start(), kMostPositions);
    walk.ForLines([&](int64_t tap, int64_t position) {
      const Record** const line = table + tap / kTaps * kMostPositions;
      for (int64_t i = begin; i < end; ++i) line[i] = images + (image + position + i) * tiles;
    });
  }

  template <int kRows>
  void WithRows(int rows, int64_t first_row) {
    if constexpr (kRows > 1) {
      if (rows < kRows) return WithRows<kRows - 1>(rows, first_row);
    }
    MultiplyPanels<kRows>(first_row);
  }

  template <int kRows>
  TFBS_LOOP void MultiplyPanels(int64_t first_row) {
    const int64_t lines = lines_, ahead_step = ahead_step_;
    uintptr_t ahead = ahead_;
    for (int64_t panel = task_.first_panel; panel < task_.end_panel; ++panel) {
      const int32_t* const sources = job_.sources + job_.starts[panel];
      const int64_t tiles =  // of one tap
          static_cast<uint32_t>(job_.starts[panel + 1] - job_.starts[panel]) /
          static_cast<uint32_t>(lines * kTaps);
      Vec totals[kRows][1];
#pragma GCC unroll 7
      for (int row = 0; row < kRows; ++row) totals[row][0] = Vec{};
      for (int64_t line = 0; line < lines; ++line) {
        const uint32_t* weights = Int8Tiles(job_, panel) + line * kTaps * tiles * kInt8TileWords;
        for (int64_t i = 0; i < tiles; ++i, weights += kInt8TileWords, ahead += ahead_step) {
          PrefetchToL2(ahead), PrefetchToL2(ahead + kCacheLineBytes);
          AddTile(table_ + line * kMostPositions, sources[i], weights, tiles * kInt8TileWords,
                  totals);
        }
      }
      epilogue_.Finish(totals, first_row, panel, Lanes(job_.outputs - panel * kTileSide));
    }
    ahead_ = ahead;
  }

  // Adds one tile of channels at three taps, whose weights lie `tap_step` words apart.
  template <int kRows>
  TFBS_INLINE static void AddTile(const Record* const* positions, int64_t tile,
                                  const uint32_t* weights, int64_t tap_step,
                                  Vec (&totals)[kRows][1]) {
    Bits w[kTaps][4];
#pragma GCC unroll 3
    for (int tap = 0; tap < kTaps; ++tap, weights += tap_step) {
      asm("" : "+r"(weights));  // or each word's address would be worked out ahead, and spilled
#pragma GCC unroll 4
      for (int word = 0; word < 4; ++word) {
        w[tap][word] = LoadRaw<Bits>(weights + word * kTileSide, Full{});
      }
    }
    asm("" : "+r"(positions));
#pragma GCC unroll 9
    for (int position = 0; position < kRows + kTaps - 1; ++position) {
      const Record& x = positions[position][tile];
#pragma GCC unroll 3
      for (int tap = 0; tap < kTaps; ++tap) {
        const int row = position - tap;
        if (row < 0 || row >= kRows) continue;
        Bits sum = Bits{} + x.correction;
#pragma GCC unroll 4
        for (int word = 0; word < 4; ++word) sum = Dot4(Bits{} + x.values[word], w[tap][word], sum);
        totals[row][0] =
            Fma(__builtin_convertvector(Ints(sum), Vec), Splat(x.scale), totals[row][0]);
      }
    }
  }

  const DirectInt8Job& direct_;
  const PanelJob& job_;
  const DirectTasks::Task task_;
  const int64_t lines_;         // of taps
  const Record** const table_;  // [lines, kMostPositions]
  const DirectInt8Epilogue epilogue_;
  uintptr_t ahead_;
  int64_t ahead_step_;  // the bytes for each call of AddTile
};

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_INT8_LINES_H_
