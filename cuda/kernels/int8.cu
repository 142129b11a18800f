// Packed weights lie as mma wants its B, so operands go from global memory straight to registers.
#include "cuda/kernels/epilogue.cuh"
#include "cuda/kernels/int8.h"

namespace tfbs::cuda {

// Of the magnitudes in a warp. As integers, NaN is the largest.
TFBS_DEVICE float WarpPeak(uint32_t magnitude) {
#pragma unroll
  for (int flip = 16; flip > 0; flip /= 2) {
    magnitude = max(magnitude, __shfl_xor_sync(kAllLanes, magnitude, flip));
  }
  return __uint_as_float(magnitude);
}

TFBS_DEVICE uint32_t Magnitude(float x) { return __float_as_uint(x) & 0x7FFFFFFF; }

template <class T>
TFBS_DEVICE void Quantize(const QuantizeParameters& p) {
  static_assert(kGroupSize == 32);
  const QuantizedRows& to = p.result;
  const int64_t row = int64_t{blockIdx.x} * kInt8Warps + threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  if (row >= to.rows) return;
  const auto read = [&](int run) -> float {
    const int64_t at = row * p.inputs + 32 * run + lane;
    if (32 * run + lane >= p.inputs) return 0;
    return p.steps ? p.x.as<const int8_t>()[at] : LoadOne<T>(p.x, at);
  };
  uint32_t peak = 0;
  for (int run = 0; run < to.runs; ++run) peak = max(peak, Magnitude(read(run)));
  const GpuQuantization quantization(WarpPeak(peak));
  if (lane == 0) to.steps[row] = p.steps ? p.steps.as<const float>()[row] : quantization.scale();
  for (int run = 0; run < to.runs; ++run) {
    const float x = read(run), share = quantization.Share(WarpPeak(Magnitude(x)));
    const float multiplier = fminf(fmaxf(ceilf(share), 1), GpuQuantization::kMaxMultiplier);
    const int64_t at = row * to.runs + run;
    to.values[32 * at + lane % 4 * 8 + lane / 16 * 4 + lane % 16 / 4] =
        __float2int_rn(p.steps ? x : x * quantization.Factor(multiplier));
    if (lane == 0) to.multipliers[run * to.rows + row] = p.steps ? 1 : multiplier;
  }
}

inline constexpr uint32_t kToSigned = kWeightOffset * 0x01010101;

template <class T>
TFBS_DEVICE void Int8Product(const Int8ProductParameters& p) {
  constexpr int kHalves = kInt8Rows / 16, kEights = kInt8Rows / 8;
  const unsigned spans = CeilDiv(p.lines.count, kInt8Warps);
  const int panel = blockIdx.x % spans * kInt8Warps + threadIdx.x / 32;
  const RowTile rows(p.groups, blockIdx.x / spans, kInt8Rows, p.x.rows);
  if (panel >= p.lines.count || rows.size <= 0) return;
  // A lane has every eighth row from `major`, and one word of each tile's depth. One mma takes the
  // panel's even columns and the other its odd ones, so a lane reads two adjacent columns of the
  // weights, and gets the sums of four.
  const int major = threadIdx.x % 32 / 4, minor = threadIdx.x % 4;
  int64_t own_rows[kEights];
#pragma unroll
  for (int i = 0; i < kEights; ++i) own_rows[i] = rows.first + min(major + 8 * i, rows.size - 1);
  const uint2* x = reinterpret_cast<const uint2*>(p.x.values) + minor;
  const uint2* weights = p.weights.as<const uint2>() + rows.group * p.lines.weights / 8 +
                         minor * (kTileSide / 2) + major;

  float totals[kEights][4] = {};
  const int end = p.lines.starts[panel + 1];
  for (int tile = p.lines.starts[panel]; tile < end;) {
    int exact[kEights][4] = {};
    for (const int stop = min(end, tile + GpuQuantization::kExactTiles); tile < stop;) {
      const int run = p.lines.entries[tile].source / 2;
      uint2 a[kEights];
#pragma unroll
      for (int i = 0; i < kEights; ++i) a[i] = x[(own_rows[i] * p.x.runs + run) * 4];
      int sums[kHalves][2][4] = {};
      do {
        const bool is_second = p.lines.entries[tile].source % 2;
        const uint2 b = weights[int64_t{tile} * (kTileSize / 8)];
#pragma unroll
        for (int h = 0; h < kHalves; ++h) {
          const uint32_t a0 = is_second ? a[2 * h].y : a[2 * h].x;
          const uint32_t a1 = is_second ? a[2 * h + 1].y : a[2 * h + 1].x;
          MmaInt8(sums[h][0], a0, a1, b.x ^ kToSigned);
          MmaInt8(sums[h][1], a0, a1, b.y ^ kToSigned);
        }
      } while (++tile < stop && p.lines.entries[tile].source / 2 == run);
#pragma unroll
      for (int i = 0; i < kEights; ++i) {
        const int multiplier = p.x.multipliers[run * p.x.rows + own_rows[i]];
#pragma unroll
        for (int j = 0; j < 4; ++j)
          exact[i][j] += sums[i / 2][j % 2][i % 2 * 2 + j / 2] * multiplier;
      }
    }
#pragma unroll
    for (int n = 0; n < 4 * kEights; ++n) totals[n / 4][n % 4] += exact[n / 4][n % 4];
  }

  const int first = panel * kTileSide + 4 * minor, width = p.lines.outputs - first;
  float scales[4] = {}, bias[4] = {};
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    if (j >= width) break;
    const int64_t own = rows.group * p.lines.outputs + first + j;
    scales[j] = p.scales.as<const float>()[own];
    if (p.epilogue.bias) bias[j] = LoadOne<T>(p.epilogue.bias, own);
  }
#pragma unroll
  for (int i = 0; i < kEights; ++i) {
    if (major + 8 * i >= rows.size || width <= 0) break;
    const float step = p.x.steps[own_rows[i]];
    float values[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) values[j] = totals[i][j] * scales[j] * step + bias[j];
    Activate(p.epilogue.activation, values);
    T* const y = p.epilogue.y.as<T>() + own_rows[i] * p.lines.outputs + first;
    if (p.wide_stores) {
      Store(y, values);
      continue;
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (j < width) Store(y + j, {values[j]});
    }
  }
}

TFBS_INT8_KERNELS(TFBS_DEFINE_KERNEL)

}  // namespace tfbs::cuda
