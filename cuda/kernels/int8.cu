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
  static_assert(Quantization::kRun == 32);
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
  const Quantization quantization(WarpPeak(peak));
  if (lane == 0) to.steps[row] = p.steps ? p.steps.as<const float>()[row] : quantization.step();
  for (int run = 0; run < to.runs; ++run) {
    const float x = read(run), share = quantization.Share(WarpPeak(Magnitude(x)));
    const float multiplier = fminf(fmaxf(ceilf(share), 1), Quantization::kMaxMultiplier);
    const int64_t at = row * to.runs + run;
    to.values[32 * at + lane / 16 * 16 + lane % 4 * 4 + lane % 16 / 4] =
        __float2int_rn(p.steps ? x : x * quantization.Factor(multiplier));
    if (lane == 0) to.multipliers[at] = p.steps ? 1 : multiplier;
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
  // A lane has every eighth row and column from `major`, and one word of each tile's depth.
  const int major = threadIdx.x % 32 / 4, minor = threadIdx.x % 4;
  int64_t first_runs[kEights];
#pragma unroll
  for (int i = 0; i < kEights; ++i) {
    first_runs[i] = (rows.first + min(major + 8 * i, rows.size - 1)) * p.x.runs;
  }
  const uint32_t* x = reinterpret_cast<const uint32_t*>(p.x.values) + minor;
  const uint32_t* weights =
      p.weights.as<const uint32_t>() + rows.group * p.lines.weights / 4 + minor * kTileSide + major;

  float totals[kHalves][2][4] = {};
  const int end = p.lines.starts[panel + 1];
  for (int tile = p.lines.starts[panel]; tile < end;) {
    int exact[kHalves][2][4] = {};
    for (const int stop = min(end, tile + Quantization::kExactTiles); tile < stop;) {
      const int run = p.lines.entries[tile].source / 2;
      int sums[kHalves][2][4] = {};
      do {
        const int half = p.lines.entries[tile].source % 2;
        const uint32_t* b = weights + int64_t{tile} * (kTileSize / 4);
#pragma unroll
        for (int h = 0; h < kHalves; ++h) {
          const uint32_t a0 = x[(first_runs[2 * h] + run) * 8 + half * 4];
          const uint32_t a1 = x[(first_runs[2 * h + 1] + run) * 8 + half * 4];
          MmaInt8(sums[h][0], a0, a1, b[0] ^ kToSigned);
          MmaInt8(sums[h][1], a0, a1, b[8] ^ kToSigned);
        }
      } while (++tile < stop && p.lines.entries[tile].source / 2 == run);
#pragma unroll
      for (int i = 0; i < 8 * kHalves; ++i) {
        const int multiplier = p.x.multipliers[first_runs[i / 8 * 2 + i % 4 / 2] + run];
        exact[i / 8][i / 4 % 2][i % 4] += sums[i / 8][i / 4 % 2][i % 4] * multiplier;
      }
    }
#pragma unroll
    for (int i = 0; i < 8 * kHalves; ++i) {
      totals[i / 8][i / 4 % 2][i % 4] += exact[i / 8][i / 4 % 2][i % 4];
    }
  }

#pragma unroll
  for (int i = 0; i < 8 * kHalves; ++i) {
    const int row = i / 8 * 16 + i % 4 / 2 * 8 + major;
    const int output = panel * kTileSide + i / 4 % 2 * 8 + 2 * minor + i % 2;
    if (row >= rows.size || output >= p.lines.outputs) continue;
    const int64_t own = rows.group * p.lines.outputs + output;
    float bias[1] = {};
    if (p.epilogue.bias) LoadEither<T>(p.epilogue.bias, own, bias);
    float value[1] = {totals[i / 8][i / 4 % 2][i % 4] * p.scales.as<const float>()[own] *
                      p.x.steps[rows.first + row]};
    Finish<T>(p.epilogue, (rows.first + row) * p.lines.outputs + output, bias, value);
  }
}

TFBS_INT8_KERNELS(TFBS_DEFINE_KERNEL)

}  // namespace tfbs::cuda
