// Kernel arguments of the norm family.
#ifndef TFBS_CORE_NORM_ARGS_H_
#define TFBS_CORE_NORM_ARGS_H_

#include "core/dropout.h"
#include "core/types.h"

namespace tfbs {

enum class NormKind : int32_t { kLayer, kRms };

// Data is [outer, groups, width, inner] and is normalised along width. Parameters are
// [groups, width], each float32 or of the data's dtype. Statistics are [outer, inner, groups].
// Any size but groups may be zero; the statistics of a row of no elements are zero.
struct NormSpec {
  NormKind kind;
  bool relu;
  float gamma_offset;  // the gain is gamma + gamma_offset, and an absent gamma is 1
  int64_t outer, groups, width, inner;
  Dropout dropout;  // indexed by the flat position in the data
};

// total = dropout(x + bias) + residual, rounded to its dtype; y = relu(normalised total * gain +
// beta). `total` may be the buffer of `residual`, and `y` that of `x`.
struct NormArgs {
  NormSpec spec;
  float epsilon;
  Input x;
  Input gamma, beta, bias, residual, smooth_scale;  // optional
  Output y;                                         // absent if only `quantized` is wanted
  Output total;                                     // present with bias, residual or dropout
  Output mean;                                      // layer norm only
  Output rstd;
  // Optional. With v = y * smooth_scale before y is rounded, scale = max|v| / 127 (448 for float8)
  // and quantized = v / scale, to nearest even. A NaN in the row makes its scale NaN.
  Output quantized, scale;
};

// Whether the gain is so small beside beta that y, rounded to this dtype, equals beta whatever the
// normalised value was. That value can then not be recovered from y.
TFBS_INLINE bool GainIsLost(float gain, float beta, DType dtype) {
  const bool half = dtype == DType::kFloat16;
  const float rounding = dtype == DType::kFloat32 ? 0x1p-24f : half ? 0x1p-11f : 0x1p-8f;
  const float least = (beta < 0 ? -beta : beta) * rounding + (half ? 0x1p-24f : 0x1p-126f);
  return gain < least && -gain < least;
}

// With g = (the norm's input gradient) + dtotal: dresidual = g, dx = dropout(g), and dbias is the
// sum of dx before it is rounded.
struct NormGradArgs {
  NormSpec spec;
  // `saved` is y, and the normalised value is (y - beta) / gain. Where GainIsLost, the CPU refuses
  // the call, and a GPU, which cannot without waiting, gives NaN.
  bool from_output;
  Input dy;
  Input saved;  // otherwise what was normalised: total, or x if there is none
  Input mean;   // layer norm only, and not with from_output
  Input rstd;
  Input gamma, beta, dtotal;  // optional; dtotal has total's dtype
  Output dx;
  Output dresidual;             // present only where it differs from dx
  Output dgamma, dbeta, dbias;  // optional
};

}  // namespace tfbs

#endif  // TFBS_CORE_NORM_ARGS_H_
