// The int8 weight format (see panel_product.h) for AVX-512 with VNNI. x is quantised as in
// int8_groups.h, and the results have the same bits.
//
// Each lane holds one row of x, and a microkernel takes one to three sets of 16 rows. A broadcast
// weight serves all of them, so panels need not be joined, which sparse ones seldom allow. The last
// few rows go to the microkernel of int8_groups.h.
//
// Each group of inputs has its own odd multiplier m, yet one register holds the sum over all
// groups. Modulo 2^32, every odd m has an inverse. While a group is added, the register holds the
// total so far times inverse(m), so that group's products need no scaling. Multiplying by m and by
// the next group's inverse then readies it for that group. The true total fits an int32, so the
// result is exact.
#ifndef TFBS_CPU_KERNELS_INT8_ROW_LANES_H_
#define TFBS_CPU_KERNELS_INT8_ROW_LANES_H_

#include "cpu/kernels/int8_groups.h"
#include "cpu/kernels/int8_lane_packing.h"

namespace tfbs::cpu::TFBS_ISA {

struct RowLanesInt8 : FormatDefaults<3 * kLanes> {
  static constexpr int kHeights[] = {1, 4, GroupMicrokernel::kMr, kLanes, 2 * kLanes, 3 * kLanes};
  static constexpr int kRowUnit = kLanes, kLongHeight = kLanes;
  static constexpr int kWords = LaneWords::kCount, kChunkTiles = kInt8ChunkTiles;
  static_assert(kWords == GroupMicrokernel::kWords);

  TFBS_LOOP static void PackX(const XRows& rows, int height, uint32_t* to) {
    if (height < kLanes || rows.x.dtype == DType::kInt8) {
      PackQuantized<GroupMicrokernel>(rows, height, to);
      if (height >= kLanes) TurnToLanes(to, CeilDiv(rows.inputs, kTileSide), height);
      return;
    }
    WithType(rows.x.dtype, [&](auto type) {
      for (int first = 0; first < height; first += kLanes) {
        const LaneQuantizer<decltype(type)> quantizer(rows, first);
        Store(rows.scales + first, quantizer.Pack(rows.scratch, {to + first * kWords, height}));
      }
    });
  }

  // The convolutions that could copy whole tiles go to int8_direct.h.
  template <class>
  static constexpr Kernel<PanelJob>* kPackImage = nullptr;

  template <int kRows, int>
  static void Multiply(const PanelJob& job, const MicrokernelArgs& m) {
    if constexpr (kRows < kLanes) {
      GroupMicrokernel::Multiply<kRows, 1>(job, m);
    } else {
      MultiplyLanes<kRows / kLanes>(m);
    }
  }

  // The sums of up to 8 rows come from int8_groups.h, as [row, output]. Those of more rows lie as
  // [output, row].
  static void Finish(const PanelEpilogue& epilogue, int64_t first, int rows, float* sums) {
    if (rows <= GroupMicrokernel::kMr) return epilogue.Finish(first, rows, sums);
    for (int row = 0; row < rows; row += kLanes) {
      epilogue.FinishTransposed(first + row, Lanes(rows - row), sums + row * kTileSide);
    }
  }

 private:
  // One word of a tile of x, for one set of rows.
  TFBS_INLINE static Bits Word(const uint32_t* tile, int set, int word) {
    return LoadRaw<Bits>(tile + (set * kWords + word) * kLanes, Full{});
  }

  // The microkernel on kSets sets of 16 rows. It leaves each set's sums as [output, row].
  template <int kSets>
  TFBS_LOOP static void MultiplyLanes(const MicrokernelArgs& m) {
    // A panel with no tile has one empty chunk.
    if (m.count == 0) {
      for (int i = 0; i < kSets * kLanes; ++i) KeepSums(m, i, 0, Vec{});
      return;
    }
    // The sums start from the correction, times the first group's inverse.
    Bits start[kSets];
    FindCorrections(m, start);
#pragma GCC unroll 3
    for (int set = 0; set < kSets; ++set)
      start[set] *= Word(X<kSets>(m, 0), set, LaneWords::kInverse);
    // The registers hold at most 24 vectors of sums, beside the operands.
    constexpr int kOutputs = kSets == 1 ? kTileSide : kTileSide / 2;
    for (int first = 0; first < kTileSide; first += kOutputs) {
      MultiplyOutputs<kOutputs>(m, first, start);
    }
  }

  // Gives what cancels the weights' zero point, over all of the chunk.
  template <int kSets>
  TFBS_INLINE static void FindCorrections(const MicrokernelArgs& m, Bits (&totals)[kSets]) {
    const int last = m.count - 1;
    const bool has_gaps = m.sources[last] - m.sources[0] != last;
#pragma GCC unroll 3
    for (int set = 0; set < kSets; ++set) {
      totals[set] = Word(X<kSets>(m, 0), set, LaneWords::kCorrection);
      if (has_gaps) continue;
      totals[set] += Word(X<kSets>(m, last), set, LaneWords::kRunningCorrection) -
                     Word(X<kSets>(m, 0), set, LaneWords::kRunningCorrection);
    }
    for (int i = 1; has_gaps && i <= last; ++i) {
#pragma GCC unroll 3
      for (int set = 0; set < kSets; ++set) {
        totals[set] += Word(X<kSets>(m, i), set, LaneWords::kCorrection);
      }
    }
  }

  // The tile of x that tile `i` of the chunk reads.
  template <int kSets>
  TFBS_INLINE static const uint32_t* X(const MicrokernelArgs& m, int i) {
    return m.x + int64_t{m.sources[i]} * (kSets * kLanes * kWords);
  }

  // Multiplies by the chunk's kOutputs outputs from `first` on. The chunk must have a tile.
  template <int kOutputs, int kSets>
  TFBS_LOOP static void MultiplyOutputs(const MicrokernelArgs& m, int first,
                                        const Bits (&start)[kSets]) {
    Bits sums[kSets][kOutputs];
#pragma GCC unroll 24
    for (int j = 0; j < kSets * kOutputs; ++j) {
      sums[j / kOutputs][j % kOutputs] = start[j / kOutputs];
    }
    const uint32_t* weights = static_cast<const uint32_t*>(m.weights[0]) + first;
    // A call that does half of the outputs prefetches half of the next chunk.
    constexpr int kAheadBytes = kOutputs * kTileSide;
    uintptr_t ahead = m.ahead[0] + first * kTileSide * m.count;
    for (int i = 0;; weights += kTileSize / 4, ahead += kAheadBytes) {
      const uint32_t* const x = X<kSets>(m, i);
      if (m.ahead_lines > 0) {
#pragma GCC unroll 4
        for (int at = 0; at < kAheadBytes; at += kCacheLineBytes) PrefetchToL2(ahead + at);
      }
      AddTile(x, weights, sums);
      if (++i == m.count) break;
      if (m.sources[i] == (m.sources[i - 1] | 1)) continue;  // the same group
      const uint32_t* const next = X<kSets>(m, i);
#pragma GCC unroll 3
      for (int set = 0; set < kSets; ++set) {
        Scale(sums[set],
              Word(x, set, LaneWords::kMultiplier) * Word(next, set, LaneWords::kInverse));
      }
    }
    const uint32_t* const last = X<kSets>(m, m.count - 1);
    const bool accumulate = m.accumulate;
    float* const kept = m.sums[0] + first * kLanes;
#pragma GCC unroll 3
    for (int set = 0; set < kSets; ++set) {
      Scale(sums[set], Word(last, set, LaneWords::kMultiplier));
#pragma GCC unroll 16
      for (int output = 0; output < kOutputs; ++output) {
        const Vec total = __builtin_convertvector(Ints(sums[set][output]), Vec);
        float* const to = kept + set * kTileSize + output * kLanes;
        Store(to, accumulate ? total + Load(to) : total);
      }
    }
  }

  template <int kOutputs>
  TFBS_INLINE static void Scale(Bits (&sums)[kOutputs], Bits factor) {
#pragma GCC unroll 16
    for (Bits& sum : sums) sum *= factor;
  }

  template <int kSets, int kOutputs>
  TFBS_INLINE static void AddTile(const uint32_t* x, const uint32_t* weights,
                                  Bits (&sums)[kSets][kOutputs]) {
#pragma GCC unroll 4
    for (int word = 0; word < 4; ++word) {
      Bits in[kSets];
#pragma GCC unroll 3
      for (int set = 0; set < kSets; ++set) in[set] = Word(x, set, word);
#pragma GCC unroll 16
      for (int output = 0; output < kOutputs; ++output) {
        const Bits w = Bits{} + weights[word * kTileSide + output];
#pragma GCC unroll 3
        for (int set = 0; set < kSets; ++set)
          sums[set][output] = Dot4(in[set], w, sums[set][output]);
      }
    }
  }
};

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_INT8_ROW_LANES_H_
