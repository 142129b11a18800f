// A convolution by int8 weights, for AVX-512 with VNNI. Like direct_product.cc, it reads its rows
// in place through a table of pointers, and writes its results from the registers. So nothing is
// gathered or transposed.
//
// Each position is quantised once, in groups of kTiles tiles of channels (int8_group_records.h).
// The microkernel sums one group's products as integers, and adds them to float32 totals with the
// group's scale. Both must fit the registers, so it takes six rows and only two panels.
#ifndef TFBS_CPU_KERNELS_INT8_DIRECT_H_
#define TFBS_CPU_KERNELS_INT8_DIRECT_H_

#include "cpu/kernels/int8_direct_epilogue.h"
#include "cpu/kernels/int8_group_records.h"
#include "cpu/kernels/int8_lines.h"

namespace tfbs::cpu::TFBS_ISA {

template <int kTiles>
class DirectInt8Task {
  using Record = GroupRecord<kTiles>;
  static constexpr int kMostRows = DirectProductJob::kMostRows;

 public:
  DirectInt8Task(const DirectInt8Job& direct, const DirectTasks::Task& task, int worker)
      : direct_(direct),
        job_(direct.panels),
        task_(task),
        worker_(worker),
        taps_(job_.patches.window.geometry.taps()),
        tap_groups_(job_.patches.window.channels / (kTiles * kTileSide)),
        table_(reinterpret_cast<const Record**>(direct.table.of(worker))),
        epilogue_(job_) {}

  void Run() {
    if (IsProduct()) QuantizeOwnRows();
    const int64_t count = task_.end_row - task_.first_row, calls = CeilDiv(count, kMostRows);
    // The next task's weights are fetched at the rate that has them all there after the last call.
    ahead_ = reinterpret_cast<uintptr_t>(Int8Tiles(job_, task_.next_panel));
    ahead_step_ = CeilDiv(kTiles * kTileSize, calls);
    WindowWalk walk(job_.patches.window, task_.first_row);
    for (int64_t call = 0, first = task_.first_row; call < calls; ++call) {
      // The rows are spread evenly, since a call with few takes nearly as long as a full one.
      const int rows = count / calls + (call < count % calls ? 1 : 0);
      FindRows(walk, first, rows);
      WithRows<kMostRows>(rows, first);
      first += rows;
    }
  }

 private:
  bool IsProduct() const { return job_.patches.gather == Patches::Gather::kNothing; }
  Record* OwnRows() const { return reinterpret_cast<Record*>(direct_.own_rows.of(worker_)); }

  // The worker's last task may have had the same rows.
  void QuantizeOwnRows() const {
    int64_t& held = *job_.packed_block.of(worker_);
    if (held == task_.first_row) return;
    held = task_.first_row;
    QuantizeGroups(job_.args.x, held * tap_groups_, (task_.end_row - held) * tap_groups_,
                   OwnRows());
  }

  // Points the table at what each tap of the next `count` rows reads.
  TFBS_LOOP void FindRows(WindowWalk& walk, int64_t first, int count) const {
    if (IsProduct()) {
      const Record* const x = OwnRows() + (first - task_.first_row) * tap_groups_;
      for (int row = 0; row < count; ++row) table_[row] = x + row * tap_groups_;
      return;
    }
    PointAtTaps<kMostRows>(job_.patches.window, walk, count,
                           reinterpret_cast<const Record*>(direct_.images), tap_groups_,
                           static_cast<const Record*>(direct_.zeros), table_);
  }

  // Turns the number of rows into a constant, and runs the microkernel over the task's panels.
  template <int kRows>
  void WithRows(int rows, int64_t first_row) {
    if constexpr (kRows > 1) {
      if (rows < kRows) return WithRows<kRows - 1>(rows, first_row);
    }
    MultiplyPanels<kRows>(first_row);
    epilogue_.FinishRows(first_row, kRows, task_);
  }

  template <int kRows>
  TFBS_LOOP void MultiplyPanels(int64_t first_row) {
    const int64_t outputs = job_.outputs, end = task_.end_panel;
    const int64_t end_of_whole = Min(end, outputs / kTileSide);
    for (int64_t panel = task_.first_panel; panel < end;) {
      if (panel + 1 < end_of_whole && job_.alike[panel] > 1) {
        Multiply<kRows, 2>(first_row, panel, Full{});
        panel += 2;
      } else {
        Multiply<kRows, 1>(first_row, panel, Lanes(outputs - panel * kTileSide));
        panel += 1;
      }
    }
  }

  // The microkernel. Each panel has `lanes` outputs.
  template <int kRows, int kPanels, class Count>
  TFBS_INLINE void Multiply(int64_t first_row, int64_t panel, Count lanes) {
    Vec totals[kRows][kPanels];
    FindTotals(panel, totals);
    epilogue_.Finish(totals, first_row, panel, lanes);
  }

  template <int kRows, int kPanels>
  TFBS_INLINE void FindTotals(int64_t panel, Vec (&totals)[kRows][kPanels]) {
#pragma GCC unroll 12
    for (int i = 0; i < kRows * kPanels; ++i) totals[i / kPanels][i % kPanels] = Vec{};
    const uint32_t* weights[kPanels];
#pragma GCC unroll 2
    for (int v = 0; v < kPanels; ++v) weights[v] = Int8Tiles(job_, panel + v);
    uintptr_t ahead = ahead_;
    const int64_t ahead_step = ahead_step_ * kPanels, tap_groups = tap_groups_;
    const auto add = [&](int64_t tap, int64_t group) __attribute__((always_inline)) {
      const Record* x[kRows];
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) {
        x[row] = table_[tap * kMostRows + row] + group;
        asm("" : "+r"(x[row]));  // or each load would add two registers
      }
#pragma GCC unroll 2
      for (int v = 0; v < kPanels; ++v) PrefetchToL2(ahead + v * kCacheLineBytes);
      ahead += ahead_step;
      AddGroup(x, weights, totals);
#pragma GCC unroll 2
      for (const uint32_t*& each : weights) {
        each += kTiles * kInt8TileWords;
        asm("" : "+r"(each));
      }
    };
    if (direct_.is_dense) {
      for (int64_t tap = 0; tap < taps_; ++tap) {
        for (int64_t group = 0; group < tap_groups; ++group) add(tap, group);
      }
    } else {
      const int32_t* const end = job_.sources + job_.starts[panel + 1];
      for (const int32_t* at = job_.sources + job_.starts[panel]; at != end; at += kTiles) {
        const uint64_t group = static_cast<uint32_t>(*at) / kTiles;
        const int64_t tap = __uint128_t{2 * group} * direct_.per_tap >> 64;
        add(tap, group - tap * tap_groups);
      }
    }
    ahead_ = ahead;
  }

  template <int kRows, int kPanels>
  TFBS_INLINE static void AddGroup(const Record* const (&x)[kRows],
                                   const uint32_t* const (&weights)[kPanels],
                                   Vec (&totals)[kRows][kPanels]) {
    Bits sums[kRows][kPanels];
#pragma GCC unroll 12
    for (int i = 0; i < kRows * kPanels; ++i) {
      sums[i / kPanels][i % kPanels] = Bits{} + x[i / kPanels]->correction;
    }
#pragma GCC unroll 4
    for (int word = 0; word < 4 * kTiles; word += 2) {
      if constexpr (kPanels == 1) {
        AddPairOfWords(x, word, weights[0], sums);
      } else {
        AddWord(x, word, weights, sums), AddWord(x, word + 1, weights, sums);
      }
    }
#pragma GCC unroll 12
    for (int i = 0; i < kRows * kPanels; ++i) {
      const int row = i / kPanels, v = i % kPanels;
      const Vec sum = __builtin_convertvector(Ints(sums[row][v]), Vec);
      totals[row][v] = Fma(sum, Splat(x[row]->scale), totals[row][v]);
    }
  }

  template <int kRows, int kPanels>
  TFBS_INLINE static void AddWord(const Record* const (&x)[kRows], int word,
                                  const uint32_t* const (&weights)[kPanels],
                                  Bits (&sums)[kRows][kPanels]) {
    Bits w[kPanels];
#pragma GCC unroll 2
    for (int v = 0; v < kPanels; ++v) w[v] = LoadRaw<Bits>(weights[v] + word * kTileSide, Full{});
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      const Bits in = Bits{} + x[row]->values[word];
#pragma GCC unroll 2
      for (int v = 0; v < kPanels; ++v) sums[row][v] = Dot4(in, w[v], sums[row][v]);
    }
  }

  // In a lone panel each broadcast would feed one product, and the loads would be the limit. So one
  // broadcast brings two words, the first to the even lanes and the second to the odd ones. They
  // then swap lanes, and each time the weights are blended to match.
  template <int kRows>
  TFBS_INLINE static void AddPairOfWords(const Record* const (&x)[kRows], int word,
                                         const uint32_t* weights, Bits (&sums)[kRows][1]) {
    const Bits first = LoadRaw<Bits>(weights + word * kTileSide, Full{});
    const Bits second = LoadRaw<Bits>(weights + (word + 1) * kTileSide, Full{});
    const Ints is_odd = (Iota() & 1) != 0;
    const Bits straight = is_odd ? second : first, crossed = is_odd ? first : second;
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      const Vec in = SplatTwo(x[row]->values + word);
      const Vec swapped = Shuffle<SwappedRuns<1>>(in, in, LaneIndices{});
      sums[row][0] = Dot4(Bits(swapped), crossed, Dot4(Bits(in), straight, sums[row][0]));
    }
  }

  const DirectInt8Job& direct_;
  const PanelJob& job_;
  const DirectTasks::Task task_;
  const int worker_;
  const int64_t taps_, tap_groups_;
  const Record** const table_;
  const DirectInt8Epilogue epilogue_;
  uintptr_t ahead_;
  int64_t ahead_step_;  // the bytes for each group of each panel
};

template <int kTiles>
void DirectInt8(const DirectInt8Job& job, int64_t task, int worker) {
  if (job.goes_by_lines) return Int8LinesTask(job, job.tasks[task], worker).Run();
  DirectInt8Task<kTiles>(job, job.tasks[task], worker).Run();
}

// For groups of one tile, and of two.
constexpr DirectInt8Kernels kDirectInt8[] = {{QuantizeImages<1>, DirectInt8<1>},
                                             {QuantizeImages<2>, DirectInt8<2>}};

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_INT8_DIRECT_H_
