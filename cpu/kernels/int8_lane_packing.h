// Packs x for int8_row_lanes.h, with the lanes along the rows.
//
// One tile of 16 rows is eight vectors, each of which has one word of every row. The rows of a
// microkernel are packed as [tiles, sets of 16 rows, words, lanes].
#ifndef TFBS_CPU_KERNELS_INT8_LANE_PACKING_H_
#define TFBS_CPU_KERNELS_INT8_LANE_PACKING_H_

#include "cpu/kernels/quantized_row.h"
#include "cpu/simd/dot.h"

namespace tfbs::cpu::TFBS_ISA {

// The words of a tile. The first four are the 16 int8 values, in the order of the weights.
struct LaneWords {
  static constexpr int kValues = 4;
  static constexpr int kMultiplier = 4;  // of the tile's group
  static constexpr int kInverse = 5;     // the multiplier times this is 1 in 32 bits
  static constexpr int kCorrection = 6;  // cancels what the weights' zero point adds to the sum
  static constexpr int kRunningCorrection = 7;  // the sum of that over this tile and all before it
  static constexpr int kCount = 8;
};

// Writes the tiles of one set of 16 rows, in order.
class LaneWriter {
 public:
  // `height` is the number of rows in all the sets.
  TFBS_INLINE LaneWriter(uint32_t* to, int height) : to_(to), step_(height * LaneWords::kCount) {}

  // Sets the multiplier for the tiles that follow. It must be odd.
  TFBS_INLINE void StartGroup(Bits multiplier) {
    multiplier_ = multiplier;
    // This guess is right in 5 bits, and each of Newton's steps doubles that.
    inverse_ = (multiplier + multiplier + multiplier) ^ 2;
#pragma GCC unroll 3
    for (int step = 0; step < 3; ++step) inverse_ *= 2 - multiplier * inverse_;
  }

  TFBS_INLINE void AddTile(const Bits* values) {
    Bits excess = {};
#pragma GCC unroll 4
    for (int word = 0; word < LaneWords::kValues; ++word) {
      excess = Dot4(values[word], Bits{} + kWeightOffset * 0x01010101, excess);
      Put(word, values[word]);
    }
    const Bits correction = -excess * multiplier_;
    running_correction_ += correction;
    Put(LaneWords::kMultiplier, multiplier_);
    Put(LaneWords::kInverse, inverse_);
    Put(LaneWords::kCorrection, correction);
    Put(LaneWords::kRunningCorrection, running_correction_);
    to_ += step_;
  }

 private:
  TFBS_INLINE void Put(int word, Bits value) const { Write(to_ + word * kLanes, Full{}, value); }

  uint32_t* to_;
  const int step_;
  Bits multiplier_ = {}, inverse_ = {}, running_correction_ = {};
};

// Gives each input the one that is kRun later, kShift bits above it.
template <int kRun, int kShift, uint32_t kLow>
TFBS_INLINE void JoinBytes(Vec (&rows)[kLanes]) {
#pragma GCC unroll 8
  for (int i = 0; i < kRun; ++i) {
    const Bits low = Bits(Shuffle<Runs<kRun, 0>>(rows[i], rows[i + kRun], LaneIndices{}));
    const Bits high = Bits(Shuffle<Runs<kRun, 1>>(rows[i], rows[i + kRun], LaneIndices{}));
    rows[i] = Vec((low & kLow) | (high << kShift & ~kLow));
  }
}

// Takes 16 tiles whose int8 values are in the low bytes of their lanes, and joins those into words
// in the order of the weights. Vector i then has the words of tiles i, i + 4, i + 8 and i + 12.
TFBS_INLINE void JoinIntoWords(Vec (&tiles)[kLanes]) {
  JoinBytes<8, 16, 0x0000FFFF>(tiles);
  JoinBytes<4, 8, 0x00FF00FF>(tiles);
}

// Quantises up to 16 rows of floats together. Each gets the same values as from QuantizedRow.
template <class T>
class LaneQuantizer {
 public:
  // Takes the rows from `first` on.
  TFBS_INLINE LaneQuantizer(const XRows& rows, int first)
      : x_(rows.x.as<const T>() + rows.start + first * rows.stride),
        stride_(rows.stride),
        inputs_(rows.inputs),
        count_(Lanes(rows.count - first)) {}

  // Gives the rows' scales. `group_peaks` is scratch, with a vector for each group.
  TFBS_INLINE Vec Pack(float* group_peaks, LaneWriter writer) const {
    Vec peaks = {};
    for (int64_t input = 0; input < inputs_; input += kGroupSize) {
      const Vec group = GroupPeaks(input);
      Store(group_peaks + input / kGroupSize * kLanes, group);
      peaks = LargerMagnitude(peaks, group);
    }
    const RowQuantization<Vec> quantization(peaks);
    for (int64_t input = 0; input < inputs_; input += kGroupSize) {
      const Vec group = Load(group_peaks + input / kGroupSize * kLanes);
      const Vec multiplier = OddMultiplier(quantization.Share(group));
      alignas(Vec) float factors[kLanes];
      Store(factors, quantization.Factor(multiplier));
      writer.StartGroup(Bits(__builtin_convertvector(multiplier, Ints)));
      for (int64_t at = input; at < Min(input + kGroupSize, inputs_); at += kTileSide) {
        PackTile(at, factors, writer);
      }
    }
    return quantization.scale();
  }

 private:
  // Calls visit(row, values) with the 16 inputs from `input` on. What lies outside x is zero.
  template <class Visit>
  TFBS_INLINE void ForRows(int64_t input, Visit visit) const {
    const T* from = x_ + input;
    if (TFBS_MOSTLY(count_ == kLanes && input + kTileSide <= inputs_)) {
#pragma GCC unroll 16
      for (int row = 0; row < kLanes; ++row, from += stride_) {
        asm("" : "+r"(from));  // or each row's offset would be worked out ahead, and spilled
        visit(row, Load(from));
      }
      return;
    }
    const int lanes = Max(0, Lanes(inputs_ - input));
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row) {
      visit(row, row < count_ && lanes > 0 ? Load(from + row * stride_, lanes) : Vec{});
    }
  }

  // Each row's largest magnitude in the group that starts at `input`.
  TFBS_INLINE Vec GroupPeaks(int64_t input) const {
    Vec peaks[kLanes];
    ForRows(input, [&](int row, Vec values) { peaks[row] = Abs(values); });
    ForRows(input + kTileSide,
            [&](int row, Vec values) { peaks[row] = LargerMagnitude(peaks[row], Abs(values)); });
    return FoldEach(peaks, LargerMagnitude);
  }

  TFBS_INLINE void PackTile(int64_t input, const float* factors, LaneWriter& writer) const {
    Vec square[kLanes];
    ForRows(input, [&](int row, Vec values) {
      square[row] = Fma(values, Splat(factors[row]), Splat(kRounder));
    });
    // The next 16 rows follow these in memory, and are fetched in its order.
    const uintptr_t next = reinterpret_cast<uintptr_t>(x_) + kLanes * (stride_ + input) * sizeof(T);
#pragma GCC unroll 16
    for (int i = 0; i < kTileSize * static_cast<int>(sizeof(T)); i += kCacheLineBytes) {
      PrefetchToL2(next + i);
    }
    JoinIntoWords(square);
    Transpose<LaneWords::kValues>(square);
    Bits words[LaneWords::kValues];
#pragma GCC unroll 4
    for (int i = 0; i < LaneWords::kValues; ++i) words[i] = Bits(square[i]);
    writer.AddTile(words);
  }

  const T* const x_;
  const int64_t stride_, inputs_;
  const int count_;
};

// The even (kOdd = 0) or odd lanes of two vectors laid end to end.
template <int kOdd>
struct EveryOther {
  static constexpr int From(int i) { return 2 * i + kOdd; }
};

// Rewrites in place rows that were packed one by one, as [tiles, rows, words]. It reads only their
// values and multipliers.
TFBS_LOOP inline void TurnToLanes(uint32_t* x, int64_t tiles, int height) {
  constexpr int kCount = LaneWords::kCount;
  for (int first = 0; first < height; first += kLanes) {
    LaneWriter writer(x + first * kCount, height);
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const uint32_t* const from = x + (tile * height + first) * kCount;
      Bits words[kCount];
#pragma GCC unroll 8
      for (int i = 0; i < kCount; ++i) words[i] = LoadRaw<Bits>(from + i * kLanes, Full{});
      // Three rounds of these shuffles transpose [16 rows, 8 words] to [8 words, 16 rows].
#pragma GCC unroll 3
      for (int round = 0; round < 3; ++round) {
        Vec next[kCount];
#pragma GCC unroll 4
        for (int i = 0; i < kCount / 2; ++i) {
          const Vec a = Vec(words[2 * i]), b = Vec(words[2 * i + 1]);
          next[i] = Shuffle<EveryOther<0>>(a, b, LaneIndices{});
          next[i + kCount / 2] = Shuffle<EveryOther<1>>(a, b, LaneIndices{});
        }
#pragma GCC unroll 8
        for (int i = 0; i < kCount; ++i) words[i] = Bits(next[i]);
      }
      if (tile % 2 == 0) writer.StartGroup(words[LaneWords::kMultiplier]);
      writer.AddTile(words);
    }
  }
}

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_INT8_LANE_PACKING_H_
