// A fast path for 16-bit layer norm with no fused stages. So few bytes move that the branches and
// prefetches which sweep.h makes for each vector would set the pace. This goes a cache line at a
// time instead, and converts each element only once.
#ifndef TFBS_CPU_KERNELS_NORM_PLAIN_H_
#define TFBS_CPU_KERNELS_NORM_PLAIN_H_

#include "cpu/kernels/norm_common.h"

namespace tfbs::cpu::TFBS_ISA {

constexpr int kCacheLineElements = 32;
constexpr int kPlainWidth = 4096;  // the widest row: as float32 it fills half of L1

TFBS_INLINE bool IsPlain(const NormJob& job, const RowTile& tile) {
  const NormArgs& args = job.args;
  return args.spec.kind == NormKind::kLayer && job.beta && job.grid.groups == 1 && !args.total &&
         !args.quantized && !args.spec.relu && tile.width % kCacheLineElements == 0 &&
         tile.width <= kPlainWidth;
}

// Gives the number of rows done. It stops at one whose mean is too large for one sweep to give the
// variance.
template <class T>
TFBS_LOOP int NormalisePlainRows(const NormJob& job, const RowTile tile) {
  constexpr int kVectors = kCacheLineElements / kLanes, kWays = Min(kVectors, 4);
  const int64_t width = tile.width;
  const T* x = job.args.x.as<const T>() + tile.offset;
  T* y = job.args.y.as<T>() + tile.offset;
  const float *const gain = job.gain, *const beta = job.beta;
  alignas(Vec) float row[kPlainWidth];
  for (int index = 0; index < tile.rows; ++index, x += width, y += width) {
    Vec sums[kWays] = {}, squares[kWays] = {};
    for (int64_t i = 0; i < width; i += kCacheLineElements) {
      Prefetch(y, i * sizeof(T));
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        const Vec value = Load(x + i + v * kLanes);
        Store(row + i + v * kLanes, value);
        sums[v % kWays] += value;
        squares[v % kWays] = Fma(value, value, squares[v % kWays]);
      }
    }
#pragma GCC unroll 4
    for (int way = 1; way < kWays; ++way) sums[0] += sums[way], squares[0] += squares[way];
    const float mean = Sum(sums[0]) / width, square = Sum(squares[0]) / width;
    if (!(2 * mean * mean <= square && square < __builtin_inff())) return index;
    const float rstd = 1 / __builtin_sqrtf(square - mean * mean + job.args.epsilon);
    job.args.mean.as<float>()[tile.Statistic(index)] = mean;
    job.args.rstd.as<float>()[tile.Statistic(index)] = rstd;
    const Vec scale = Splat(rstd), shift = Splat(-mean * rstd);
    for (int64_t i = 0; i < width; i += kCacheLineElements) {
      Prefetch(x, (width + i) * sizeof(T));
#pragma GCC unroll 8
      for (int64_t at = i; at < i + kCacheLineElements; at += kLanes) {
        Store(y + at, Fma(Fma(Load(row + at), scale, shift), Load(gain + at), Load(beta + at)));
      }
    }
  }
  return tile.rows;
}

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_NORM_PLAIN_H_
