// Splits a convolution, or its adjoint, into the phases that conv_args.h describes.
//
// In the adjoint of a strided convolution, a position receives only some of the taps, and which
// ones depends on its remainder (residue) modulo the stride. The positions with one remainder form
// a phase, which a kernel can compute as an ordinary convolution with those taps.
#include <algorithm>
#include <numeric>

#include "core/conv_args.h"

namespace tfbs {
namespace {

int32_t NumResidues(const ConvAxis& axis) { return std::min(axis.stride, axis.input); }

PhaseAxis Forward(const ConvAxis& a) {
  return {a.output, 0, 1, a.taps, 0, 1, -a.pad, a.stride, a.dilation, a.input, a.output, a.taps};
}

// The x in [1, m] with a * x = 1 modulo m, for coprime a < m.
int64_t Inverse(int64_t a, int64_t m) { return a > 1 ? m - Inverse(m % a, a) * m / a : 1; }

// Input position p gets tap t of output position (p + pad - t * dilation) / stride, if that
// division is exact. For one residue of p, the taps for which it is exact lie `period` apart, and
// the first of them solves t * dilation = p + pad modulo the stride.
PhaseAxis Adjoint(const ConvAxis& a, int32_t residue) {
  const int32_t common = std::gcd(a.stride, a.dilation), period = a.stride / common;
  const auto positions = static_cast<int32_t>(CeilDiv(a.input - residue, a.stride));
  PhaseAxis axis{positions, residue, a.stride, 0, 0, period, 0, 1, -a.dilation / common,
                 a.output,  a.input, a.taps};
  const int64_t padded = int64_t{residue} + a.pad;
  const int64_t tap = padded / common * Inverse(a.dilation / common % period, period) % period;
  if (padded % common == 0 && tap < a.taps) {
    axis.taps = CeilDiv(a.taps - tap, period);
    axis.first_tap = tap;
    axis.origin = (padded - tap * a.dilation) / a.stride;
  }
  return axis;
}

}  // namespace

int64_t NumPhases(const ConvGeometry& geometry, bool transpose) {
  int64_t count = 1;
  for (const ConvAxis& axis : geometry.axes) count *= transpose ? NumResidues(axis) : 1;
  return count;
}

ConvPhase GetPhase(const ConvGeometry& geometry, bool transpose, int64_t index) {
  ConvPhase phase;
  for (int d = 2; d >= 0; --d) {
    const ConvAxis& axis = geometry.axes[d];
    phase.axes[d] = transpose ? Adjoint(axis, index % NumResidues(axis)) : Forward(axis);
    if (transpose) index /= NumResidues(axis);
  }
  return phase;
}

}  // namespace tfbs
