// Quantises a row of x for a product with int8 weights: a scale for the row, and an odd multiplier
// for each group of 32 inputs. Quantization in core/weights.h explains the two levels.
#ifndef TFBS_CPU_KERNELS_QUANTIZED_ROW_H_
#define TFBS_CPU_KERNELS_QUANTIZED_ROW_H_

#include "cpu/kernels/panel_microkernel.h"
#include "cpu/kernels/patch_rows.h"

namespace tfbs::cpu::TFBS_ISA {

// An element times its multiplier must fit an int16, and a chunk's sum an int32.
template <class T = float>
using RowQuantization = Quantization<255, T>;
static_assert(RowQuantization<>::kLevels <= 0x7FFF);
static_assert(kInt8ChunkTiles <= RowQuantization<>::kExactTiles);

// Adding this rounds to an integer, and leaves it in the low bits.
constexpr float kRounder = 0x1.8p23f;

// An odd number from a group's share to 2 above it. int8_row_lanes.h says why it must be odd.
TFBS_INLINE Vec OddMultiplier(Vec share) {
  // A NaN, or a share above 254, gets 255.
  constexpr float kMost = RowQuantization<>::kMaxMultiplier - 1;
  share = share < kMost ? share : Splat(kMost);
  const Vec nearest_even = (share * 0.5f + kRounder - kRounder) * 2.0f;
  return nearest_even + 1.0f;
}

// One row of x as float32, with each group's multiplier and the factor that quantises the group.
class QuantizedRow {
 public:
  TFBS_INLINE explicit QuantizedRow(const XRows& rows)
      : rows_(rows),
        groups_(CeilDiv(rows.inputs, kGroupSize)),
        values_(rows.scratch),
        multipliers_(values_ + groups_ * kGroupSize),
        factors_(multipliers_ + RoundUp(groups_, kLanes)) {}

  // Takes in a row of x, and gives its scale.
  TFBS_INLINE float Read(int64_t row) const {
    const int64_t start = rows_.start + row * rows_.stride, inputs = rows_.inputs;
    const Input x = rows_.x;
    if (x.dtype == DType::kInt8) {
      const int8_t* from = x.as<const int8_t>() + start;
      for (int64_t i = 0; i + kTileSide <= inputs; i += kTileSide) {
        for (int j = 0; j < kTileSide; ++j) values_[i + j] = from[i + j];
      }
      for (int64_t i = inputs - inputs % kTileSide; i < groups_ * kGroupSize; ++i) {
        values_[i] = i < inputs ? from[i] : 0;
      }
      for (int64_t group = 0; group < groups_; ++group) multipliers_[group] = factors_[group] = 1;
      return rows_.given_scales[row];
    }
    const float peak = WithType(
        x.dtype, [&](auto type) { return FindPeaks(x.as<const decltype(type)>() + start); });
    const RowQuantization<> quantization(peak);
    for (int64_t group = 0; group < groups_; group += kLanes) {
      const Vec multiplier = OddMultiplier(quantization.Share(Load(multipliers_ + group)));
      Store(multipliers_ + group, multiplier);
      Store(factors_ + group, quantization.Factor(multiplier));
    }
    return quantization.scale();
  }

  TFBS_INLINE float multiplier(int64_t tile) const { return multipliers_[tile / 2]; }

  // Quantises a tile's inputs from `first` on. Each result is kRounder plus the int8 value.
  template <class Floats>
  TFBS_INLINE void Round(int64_t tile, int first, Floats& rounded) const {
    __builtin_memcpy(&rounded, values_ + tile * kTileSide + first, sizeof rounded);
    rounded = rounded * factors_[tile / 2] + kRounder;
  }

#if TFBS_LANES == 16
  // Quantises a tile, and reorders it to match the weights' bytes.
  TFBS_INLINE Vec RoundInWeightOrder(int64_t tile) const {
    const Vec rounded =
        Fma(Load(values_ + tile * kTileSide), Splat(factors_[tile / 2]), Splat(kRounder));
    return Shuffle<WeightOrder>(rounded, rounded, LaneIndices{});
  }
#endif

 private:
  // Byte b of word j is input j + 4 b.
  struct WeightOrder {
    static constexpr int From(int i) { return i / 4 + i % 4 * 4; }
  };

  // Copies the row as float32, and gives its largest magnitude. That of each group is left in
  // multipliers_, for Read to turn into the multiplier.
  template <class T>
  TFBS_INLINE float FindPeaks(const T* x) const {
    const int64_t inputs = rows_.inputs, groups = groups_, next_row = rows_.stride * sizeof(T);
    float* const values = values_;
    Vec peak = Splat(rows_.least_peak);
    for (int64_t first = 0; first < groups; first += kLanes) {
      Vec peaks[kLanes];
      for (int i = 0; i < kLanes; ++i) {
        const int64_t start = (first + i) * kGroupSize;
        Vec group_peak = {};
        if (TFBS_MOSTLY(start + kGroupSize <= inputs)) {
#pragma GCC unroll 8
          for (int j = 0; j < kGroupSize; j += kLanes) {
            if (j * sizeof(T) % kCacheLineBytes == 0) Prefetch(x + start + j, next_row);
            const Vec v = Load(x + start + j);
            Store(values + start + j, v);
            group_peak = LargerMagnitude(group_peak, Abs(v));
          }
        } else {
          for (int64_t at = start; start < inputs && at < start + kGroupSize; at += kLanes) {
            const Vec v = at < inputs ? Load(x + at, Lanes(inputs - at)) : Vec{};
            Store(values + at, v);
            group_peak = LargerMagnitude(group_peak, Abs(v));
          }
        }
        peaks[i] = group_peak;
      }
      const Vec each = FoldEach(peaks, LargerMagnitude);
      Store(multipliers_ + first, each);
      peak = LargerMagnitude(peak, each);
    }
    return Fold(peak, LargerMagnitude);
  }

  const XRows& rows_;
  const int64_t groups_;
  float *const values_, *const multipliers_, *const factors_;
};

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_QUANTIZED_ROW_H_
