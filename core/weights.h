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

inline constexpr uint32_t kWeightOffset = 128;

// Saved models hold both, so each is the same on every processor.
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

// For int8 weights, x is quantised as it comes: in this way, but for cpu/kernels/int8_quads.h. An
// element is step * multiplier * q: q is an int8, a run of kRun inputs has an integer multiplier,
// and a row has a float32 step. So a few huge channels cost only their own runs any precision, and
// the sums are still of integers.
struct Quantization {
  static constexpr int kRun = 32;
  static constexpr int kMaxMultiplier = 32;
  static constexpr int kLevels = 127 * kMaxMultiplier;  // steps in a row's largest magnitude
  // An int32 holds the sum over this many tiles, even of weights of -128.
  static constexpr int kExactTiles = 0x7FFFFFFF / (kLevels * 128 * kTileSide);

  // From the row's largest magnitude. A row that is not finite has a step of NaN.
  TFBS_INLINE explicit Quantization(float peak)
      : peak_(peak < 1e-30f ? 1e-30f : peak) {}  // so that kLevels / peak is finite

  TFBS_INLINE float step() const { return peak_ / kLevels + (peak_ - peak_); }

  // Both take floats or vectors of them. The multiplier is Share of the run's peak, rounded up.
  template <class T>
  TFBS_INLINE T Share(T run_peak) const {
    return run_peak * (kMaxMultiplier / peak_);
  }
  template <class T>
  TFBS_INLINE T Factor(T multiplier) const {
    return kLevels / peak_ / multiplier;
  }

 private:
  float peak_;
};

// Sorts the rows of a product into groups, each with a matrix of its own. Rows past the sum of the
// sizes give zeros.
struct RowGroups {
  Input sizes = {};  // optional; int64
  int64_t count = 1;
};

}  // namespace tfbs

#endif  // TFBS_CORE_WEIGHTS_H_
