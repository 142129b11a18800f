// The int8 weight format (see panel_product.h) for AVX-512 with VNNI. x is quantised as in
// int8_groups.h, and the results have the same bits.
//
// The lanes run along 16, 32 or 48 rows of x, and the weights are broadcast. So a sparse panel
// needs no more loads than a dense one. The last few rows go to the microkernel of int8_groups.h.
//
// Each group of inputs has its own multiplier, yet one register holds the sum over all groups. The
// sums wrap round at 2^32, and in that arithmetic every odd number has an inverse, so dividing by
// it loses nothing. While a group is added, the register holds the total so far divided by that
// group's multiplier. One multiplication then converts it for the next group.
#ifndef TFBS_CPU_KERNELS_INT8_ROW_LANES_H_
#define TFBS_CPU_KERNELS_INT8_ROW_LANES_H_

#include "cpu/kernels/int8_groups.h"
#include "cpu/kernels/int8_lane_packing.h"

namespace tfbs::cpu::TFBS_ISA {

struct RowLanesInt8 : FormatDefaults<3 * kLanes> {
  static constexpr int kHeights[] = {1, 4, GroupMicrokernel::kMr, kLanes, 2 * kLanes, 3 * kLanes};
  static constexpr int kRowUnit = kLanes;
  static constexpr int kWords = LaneWords::kCount, kChunkTiles = kInt8ChunkTiles;
  static_assert(kWords == GroupMicrokernel::kWords);

  TFBS_LOOP static void PackX(const XRows& rows, int height, uint32_t* to) {
    if (height < kLanes || rows.x.dtype == DType::kInt8) {
      PackQuantized<GroupMicrokernel>(rows, height, to);
      return ArrangeGathered(to, CeilDiv(rows.inputs, kTileSide), height);
    }
    WithType(rows.x.dtype, [&](auto type) {
      for (int first = 0; first < height; first += kLanes) {
        const LaneQuantizer<decltype(type)> quantizer(rows, first);
        Store(rows.scales + first, quantizer.Pack(rows.scratch, {to + first * kWords, height}));
      }
    });
  }

  static void ArrangeGathered(uint32_t* x, int64_t tiles, int height) {
    if (height >= kLanes) TurnToLanes(x, tiles, height);
  }

  template <int kRows, int>
  static void Multiply(const PanelJob& job, const MicrokernelArgs& m) {
    if constexpr (kRows < kLanes) {
      GroupMicrokernel::Multiply<kRows, 1>(job, m);
    } else {
      MultiplyLanes<kRows / kLanes>(m);
    }
  }

  // Only the microkernel of int8_groups.h leaves its sums by row.
  static void Finish(const PanelEpilogue& epilogue, int64_t first, int rows, float* sums) {
    if (rows <= GroupMicrokernel::kMr) return epilogue.Finish(first, rows, sums);
    for (int row = 0; row < rows; row += kLanes) {
      epilogue.FinishTransposed(first + row, Lanes(rows - row), sums + row * kTileSide);
    }
  }

 private:
  // One word of a tile of x, for the rows of vector `v`.
  TFBS_INLINE static Bits Word(const uint32_t* tile, int v, int word) {
    return LoadRaw<Bits>(tile + (v * kWords + word) * kLanes, Full{});
  }

  // The microkernel on kVectors sets of 16 rows. It leaves each set's sums as [output, row].
  template <int kVectors>
  TFBS_LOOP static void MultiplyLanes(const MicrokernelArgs& m) {
    // A panel with no tile has one empty chunk.
    if (m.count == 0) {
      for (int i = 0; i < kVectors * kLanes; ++i) KeepSums(m, i, 0, Vec{});
      return;
    }
    // The sums start from the correction, divided by the first group's multiplier.
    Bits start[kVectors];
    FindCorrections(m, start);
#pragma GCC unroll 3
    for (int v = 0; v < kVectors; ++v) start[v] *= Word(X<kVectors>(m, 0), v, LaneWords::kInverse);
    // The registers hold at most 24 vectors of sums, beside the operands.
    constexpr int kOutputs = kVectors == 1 ? kTileSide : kTileSide / 2;
    for (int first = 0; first < kTileSide; first += kOutputs) {
      MultiplyOutputs<kOutputs>(m, first, start);
    }
  }

  // Gives what cancels the weights' zero point, over all of the chunk.
  template <int kVectors>
  TFBS_INLINE static void FindCorrections(const MicrokernelArgs& m, Bits (&totals)[kVectors]) {
    const int last = m.count - 1;
    const bool has_gaps = m.sources[last] - m.sources[0] != last;
#pragma GCC unroll 3
    for (int v = 0; v < kVectors; ++v) {
      totals[v] = Word(X<kVectors>(m, 0), v, LaneWords::kCorrection);
      if (has_gaps) continue;
      totals[v] += Word(X<kVectors>(m, last), v, LaneWords::kCorrections) -
                   Word(X<kVectors>(m, 0), v, LaneWords::kCorrections);
    }
    for (int i = 1; has_gaps && i <= last; ++i) {
#pragma GCC unroll 3
      for (int v = 0; v < kVectors; ++v) {
        totals[v] += Word(X<kVectors>(m, i), v, LaneWords::kCorrection);
      }
    }
  }

  // The tile of x that tile `i` of the chunk reads.
  template <int kVectors>
  TFBS_INLINE static const uint32_t* X(const MicrokernelArgs& m, int i) {
    return m.x + int64_t{m.sources[i]} * (kVectors * kLanes * kWords);
  }

  // Multiplies by the chunk's kOutputs outputs from `first` on. The chunk must have a tile.
  template <int kOutputs, int kVectors>
  TFBS_LOOP static void MultiplyOutputs(const MicrokernelArgs& m, int first,
                                        const Bits (&start)[kVectors]) {
    Bits sums[kVectors][kOutputs];
#pragma GCC unroll 24
    for (int j = 0; j < kVectors * kOutputs; ++j) {
      sums[j / kOutputs][j % kOutputs] = start[j / kOutputs];
    }
    const uint32_t* weights = static_cast<const uint32_t*>(m.weights[0]) + first;
    // Each call prefetches the share of the next chunk that it has of the outputs.
    constexpr int kAheadBytes = kOutputs * kTileSide;
    uintptr_t ahead = m.ahead[0] + first * kTileSide * m.count;
    for (int i = 0;; weights += kTileSize / 4, ahead += kAheadBytes) {
      const uint32_t* const x = X<kVectors>(m, i);
      if (m.ahead_lines > 0) {
#pragma GCC unroll 4
        for (int at = 0; at < kAheadBytes; at += kCacheLineBytes) PrefetchToL2(ahead + at);
      }
      AddTile(x, weights, sums);
      if (++i == m.count) break;
      if (m.sources[i] == (m.sources[i - 1] | 1)) continue;  // the same group
      const uint32_t* const next = X<kVectors>(m, i);
#pragma GCC unroll 3
      for (int v = 0; v < kVectors; ++v) {
        Scale(sums[v], Word(x, v, LaneWords::kMultiplier) * Word(next, v, LaneWords::kInverse));
      }
    }
    const uint32_t* const last = X<kVectors>(m, m.count - 1);
    const bool accumulate = m.accumulate;
    float* const kept = m.sums[0] + first * kLanes;
#pragma GCC unroll 3
    for (int v = 0; v < kVectors; ++v) {
      Scale(sums[v], Word(last, v, LaneWords::kMultiplier));
#pragma GCC unroll 16
      for (int output = 0; output < kOutputs; ++output) {
        const Vec total = __builtin_convertvector(Ints(sums[v][output]), Vec);
        float* const to = kept + v * kTileSize + output * kLanes;
        Store(to, accumulate ? total + Load(to) : total);
      }
    }
  }

  template <int kOutputs>
  TFBS_INLINE static void Scale(Bits (&sums)[kOutputs], Bits factor) {
#pragma GCC unroll 16
    for (Bits& sum : sums) sum *= factor;
  }

  template <int kVectors, int kOutputs>
  TFBS_INLINE static void AddTile(const uint32_t* x, const uint32_t* weights,
                                  Bits (&sums)[kVectors][kOutputs]) {
#pragma GCC unroll 4
    for (int word = 0; word < 4; ++word) {
      Bits in[kVectors];
#pragma GCC unroll 3
      for (int v = 0; v < kVectors; ++v) in[v] = Word(x, v, word);
#pragma GCC unroll 16
      for (int output = 0; output < kOutputs; ++output) {
        const Bits w = Bits{} + weights[word * kTileSide + output];
#pragma GCC unroll 3
        for (int v = 0; v < kVectors; ++v) sums[v][output] = Dot4(in[v], w, sums[v][output]);
      }
    }
  }
};

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_INT8_ROW_LANES_H_
