// The weights of a product, as one operand: an index of their blocks, and a format.
#ifndef TFBS_CORE_WEIGHTS_H_
#define TFBS_CORE_WEIGHTS_H_

#include "core/conv_args.h"
#include "core/types.h"

namespace tfbs {

// A tile is this many inputs by as many outputs, and a panel is the tiles of the same outputs.
// 16 outputs are a cache line of float32, and 16 inputs the depth of a GPU's int8 product.
inline constexpr int kTileSide = 16;
inline constexpr int kTileSize = kTileSide * kTileSide;

// The zero point of int8 weights, which are stored as unsigned bytes.
inline constexpr uint32_t kWeightOffset = 128;

// How the weights lie in memory. Saved models hold both forms, so neither may depend on the
// processor.
enum class Packing : int32_t {
  // [blocks, rows, columns], in the index's order.
  kBlocks,
  // [tiles, 16, 16], by panel and then by input, with zeros past the matrix. A float tile is
  // [input, output]. An int8 tile is [4, output, 4], and [j, n, b] is the weight of input j + 4 b,
  // as an unsigned byte with kWeightOffset added. x86 multiplies only unsigned bytes by signed
  // ones.
  kTiles,
};

struct Weights {
  const LayoutPlan* index;
  Packing packing;
  bool transpose;  // only kBlocks can be
  Input values;
  Input gate = {};    // optional, for each block; a block whose gate is zero is not read
  Input scales = {};  // with int8 values, float32 for each output
};

// The inputs in a group of a quantised row.
inline constexpr int kGroupSize = 2 * kTileSide;

// How one row of x is quantised for a product with int8 weights. (cpu/kernels/int8_quads.h has a
// scheme of its own.)
//
// The quantisation is symmetric, with scales on two levels. The row has a float32 scale, and each
// group of inputs has an integer multiplier from 1 to kMost. An element is then scale *
// multiplier * q, where q is an int8. So a few huge channels cost precision only in their own
// groups, and the sums are still sums of integers.
//
// Peak is float, or a vector of floats for several rows.
template <int kMost, class Peak = float>
struct Quantization {
  static constexpr int kMaxMultiplier = kMost;
  static constexpr int kLevels = 127 * kMaxMultiplier;  // a row's largest magnitude / its scale
  // An int32 holds the sum over this many tiles, even of weights of -128.
  static constexpr int kExactTiles = 0x7FFFFFFF / (kLevels * 128 * kTileSide);

  // `peak` is the row's largest magnitude.
  TFBS_INLINE explicit Quantization(Peak peak)
      : peak_(peak < 1e-30f ? Peak{} + 1e-30f : peak) {}  // so that kLevels / peak is finite

  // The second term is zero for a finite row, and makes any other's scale NaN.
  TFBS_INLINE Peak scale() const { return peak_ / float{kLevels} + (peak_ - peak_); }

  // A group's multiplier before it is rounded up. T is float or a vector of floats.
  template <class T>
  TFBS_INLINE T Share(T group_peak) const {
    return group_peak * (float{kMaxMultiplier} / peak_);
  }
  // What a group's elements are multiplied by to give q, before rounding.
  template <class T>
  TFBS_INLINE T Factor(T multiplier) const {
    return float{kLevels} / peak_ / multiplier;
  }

 private:
  Peak peak_;
};

// Sorts the rows of a product into groups, each with a matrix of its own. Rows past the sum of the
// sizes give zeros.
struct RowGroups {
  Input sizes = {};  // optional; int64
  int64_t count = 1;
};

}  // namespace tfbs

#endif  // TFBS_CORE_WEIGHTS_H_
