// The int8 weight format (see panel_product.h) in which x has a scale for each row and an integer
// multiplier for each group of 32 inputs (quantized_row.h). It also takes an x that is int8
// already, whose multipliers are all 1.
//
// The microkernel has two versions. One is for processors with a dot product of four bytes, such as
// VNNI and NEON. The other widens both operands to int16.
#ifndef TFBS_CPU_KERNELS_INT8_GROUPS_H_
#define TFBS_CPU_KERNELS_INT8_GROUPS_H_

#include "cpu/kernels/panel_product.h"
#include "cpu/kernels/quantized_row.h"
#include "cpu/simd/dot.h"

namespace tfbs::cpu::TFBS_ISA {

#ifdef TFBS_HAS_DOT4

// The microkernel on bytes. For each tile, a packed row of x has six words:
//   0 to 3   the 16 int8 values, in the order of the weights
//   4        the multiplier of the tile's group
//   5        the correction for the weights' zero point, which the sums start from
// With 16 lanes it is padded to eight words, to match int8_row_lanes.h.
struct GroupMicrokernel : FormatDefaults<kLanes == 16 ? 8 : kLanes == 8 ? 6 : 3> {
  static constexpr int kWords = kLanes == 16 ? 8 : 6;

  TFBS_INLINE static void PackTile(const QuantizedRow& row, int64_t tile, uint32_t* to) {
#if TFBS_LANES == 16
    const Vec rounded = row.RoundInWeightOrder(tile);
    Write(to, Full{}, LowBytes(Bits(rounded)));
    const int32_t sum = Sum(rounded - kRounder);
#else
    using Floats = float __attribute__((vector_size(16)));
    using Words4 = uint32_t __attribute__((vector_size(16)));
    Words4 quads = {};
    Floats total = {};
#pragma GCC unroll 4
    for (int b = 0; b < 4; ++b) {
      Floats rounded;
      row.Round(tile, 4 * b, rounded);
      quads |= (Words4(rounded) & 0xFF) << (8 * b);
      total += rounded - kRounder;
    }
    __builtin_memcpy(to, &quads, sizeof quads);
    const int32_t sum = total[0] + total[1] + total[2] + total[3];
#endif
    to[4] = static_cast<int32_t>(row.multiplier(tile));
    to[5] = (kDot4Offset - kWeightOffset) * sum;
  }

  template <int kRows, int>
  TFBS_LOOP static void Multiply(const PanelJob&, const MicrokernelArgs& given) {
    constexpr int kVectors = kPanelVectors;
    const MicrokernelArgs m = given;
    Bits totals[kRows][kVectors];
    uint32_t zero = 0;
    asm("" : "+r"(zero));  // or it becomes a memset, which is slow to start
#pragma GCC unroll 24
    for (int j = 0; j < kRows * kVectors; ++j) totals[j / kVectors][j % kVectors] = Bits{} + zero;
    for (int i = 0; i < m.count;) {
      // A group is an even tile of x and the odd one after it. A sparse panel may have only one.
      const bool is_whole = i + 1 < m.count && m.sources[i + 1] == (m.sources[i] | 1);
      is_whole ? AddGroup<2>(m, i, totals) : AddGroup<1>(m, i, totals);
      i += is_whole ? 2 : 1;
    }
#pragma GCC unroll 24
    for (int j = 0; j < kRows * kVectors; ++j) {
      KeepSums(m, j / kVectors, j % kVectors, Ints(totals[j / kVectors][j % kVectors]));
    }
  }

 private:
  // Adds to the totals the product of the kTiles tiles from `first` on, which share a multiplier.
  template <int kTiles, int kRows, int kVectors>
  TFBS_INLINE static void AddGroup(const MicrokernelArgs& m, int64_t first,
                                   Bits (&totals)[kRows][kVectors]) {
    const uint32_t* x[kTiles];
#pragma GCC unroll 2
    for (int i = 0; i < kTiles; ++i) {
      x[i] = m.x + (m.sources[first] + i) * m.x_tile;
      asm("" : "+r"(x[i]));  // or each word's offset would be worked out ahead, and spilled
      FetchAhead<kRows, 1, kWords, kTileSize>(m, first + i, x[i]);
    }
    const int8_t* const tiles = static_cast<const int8_t*>(m.weights[0]) + first * kTileSize;
    Bits sums[kRows][kVectors];
#pragma GCC unroll 12
    for (int row = 0; row < kRows; ++row) {
      Bits start = {};
      for (int i = 0; kWeightOffset != kDot4Offset && i < kTiles; ++i) {
        start += x[i][row * kWords + 5];
      }
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[row][v] = start;
    }
#pragma GCC unroll 8
    for (int word = 0; word < 4 * kTiles; ++word) {
      Bits w[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        w[v] = LoadRaw<Bits>(tiles + 4 * (word * kTileSide + v * kLanes), Full{});
      }
#pragma GCC unroll 12
      for (int row = 0; row < kRows; ++row) {
        const Bits in = Bits{} + x[word / 4][row * kWords + word % 4];
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) sums[row][v] = Dot4(in, w[v], sums[row][v]);
      }
    }
#pragma GCC unroll 24
    for (int j = 0; j < kRows * kVectors; ++j) {
      const int row = j / kVectors, v = j % kVectors;
      totals[row][v] += sums[row][v] * x[0][row * kWords + 4];
    }
  }
};

#else

// The operands of MultiplyWords on int16. Word i of a packed row holds inputs i and i + 8, each
// already times its multiplier. With kStaged, Stage has widened the weights beforehand.
template <bool kStaged>
struct Int16Operands {
  using Sum = Ints;
  using Element = std::conditional_t<kStaged, int16_t, int8_t>;
  using Halves = int16_t __attribute__((vector_size(4 * kLanes)));
  using UnsignedHalves = uint16_t __attribute__((vector_size(4 * kLanes)));
  static constexpr int kWords = 8, kSourceBytes = kTileSize;

  static Ints Weights(const Element* tile, int word, int v) {
    if (kStaged) return LoadRaw<Ints>(tile + 2 * (word * kTileSide + v * kLanes), Full{});
    // The xor takes the zero point off. The shifts then sign-extend the low or the high bytes.
    const auto bytes =
        LoadRaw<UnsignedHalves>(tile + 4 * (word % 4 * kTileSide + v * kLanes), Full{}) ^ 0x8080;
    return Ints(Halves(word < 4 ? bytes << 8 : bytes) >> 8);
  }
  static Ints Broadcast(const uint32_t* x) { return Ints(Bits{} + *x); }
  static Ints MultiplyAdd(Ints x, Ints w, Ints sum) {
    return Ints(Dot2(Bits(x), Bits(w), Bits(sum)));
  }
};

// The microkernel on int16.
struct GroupMicrokernel : FormatDefaults<kBroadcastRows> {
  static constexpr int kWords = 8;

  TFBS_INLINE static void PackTile(const QuantizedRow& row, int64_t tile, uint32_t* to) {
    constexpr int kWidth = Min(kLanes, kWords);
    using Floats = float __attribute__((vector_size(4 * kWidth)));
    using Pairs = uint32_t __attribute__((vector_size(4 * kWidth)));
    const float multiplier = row.multiplier(tile);
    for (int i = 0; i < kWords; i += kWidth) {
      Floats low, high;
      row.Round(tile, i, low);
      row.Round(tile, i + kWords, high);
      const Pairs pairs = (Pairs((low - kRounder) * multiplier + kRounder) & 0xFFFF) |
                          Pairs((high - kRounder) * multiplier + kRounder) << 16;
      __builtin_memcpy(to + i, &pairs, sizeof pairs);
    }
  }

  TFBS_LOOP static bool Stage(const PanelJob&, const RowBlock& block, const PanelChunk& chunk,
                              void* staged) {
    if (block.rows <= kMr) return false;
    const int8_t* tile = reinterpret_cast<const int8_t*>(chunk.weights);
    Ints* to = static_cast<Ints*>(staged);
    for (int left = chunk.count; left > 0; --left, tile += kTileSize) {
#pragma GCC unroll 32
      for (int i = 0; i < kWords * kPanelVectors; ++i) {
        *to++ = Int16Operands<false>::Weights(tile, i / kPanelVectors, i % kPanelVectors);
      }
    }
    return true;
  }

  template <int kRows, int>
  static void Multiply(const PanelJob&, const MicrokernelArgs& m) {
    m.staged ? MultiplyWords<Int16Operands<true>, kRows, 1>(m)
             : MultiplyWords<Int16Operands<false>, kRows, 1>(m);
  }
};

#endif

// Quantises some rows of x, and has Format::PackTile write each tile of each.
template <class Format>
TFBS_LOOP void PackQuantized(const XRows& rows, int height, uint32_t* to) {
  const QuantizedRow quantized(rows);
  const int64_t tiles = CeilDiv(rows.inputs, kTileSide);
  for (int row = 0; row < height; ++row) {
    // Where the microkernel is higher than the rows that are left, the last row is repeated.
    if (row < rows.count) rows.scales[row] = quantized.Read(row);
    for (int64_t tile = 0; tile < tiles; ++tile) {
      Format::PackTile(quantized, tile, to + (tile * height + row) * Format::kWords);
    }
  }
}

struct GroupedInt8 : GroupMicrokernel {
  static constexpr int kChunkTiles = kInt8ChunkTiles;
  static constexpr auto PackX = PackQuantized<GroupMicrokernel>;
};

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_INT8_GROUPS_H_
