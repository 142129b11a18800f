// The int8 weight format (see panel_product.h) for AVX2 and AVX-512 without VNNI.
//
// There the quickest product is vpmaddubsw, whose sums are int16 and saturate. So x is quantised to
// fit. The four inputs that meet in one int16 are a group, called a quad. Its positive values sum
// to at most 128, and its negative ones to at least -128. Weights are under 256, so no sum passes
// 32640 in size.
//
// An element is its row's scale, times its quad's integer multiplier, times an int8. The multiplier
// costs nothing: vpmaddwd must widen the sums anyway, and multiplies by it as it does so.
#ifndef TFBS_CPU_KERNELS_INT8_QUADS_H_
#define TFBS_CPU_KERNELS_INT8_QUADS_H_

#include <immintrin.h>

#include "cpu/kernels/panel_product.h"
#include "cpu/simd/dot.h"

namespace tfbs::cpu::TFBS_ISA {

// For each tile, a packed row of x has eight words:
//   0 to 3   the 16 int8 values, in the order of the weights
//   4 and 5  the four quads' multipliers as int16; a word of them serves two words of values
//   6        the sum of the values times their multipliers, to correct for the weights' zero point
//   7        unused
//
// On AVX2, the sums of four rows take 8 of the 16 registers, the weights take 4, and x and the
// products take the other 4.
struct QuadInt8 : FormatDefaults<kLanes == 16 ? 12 : 4> {
  static constexpr int kWords = 8;
  static constexpr int kChunkTiles = kInt8ChunkTiles;
  // A quad's sum is scaled to at most kLevels, and rounding adds at most 2 to that. 2, 3 and 4
  // divide both constants, so a row whose non-zero values differ only in sign is quantised exactly.
  static constexpr int kLevels = 120, kMaxMultiplier = 480;
  static_assert(int64_t{kChunkTiles} * 4 * 256 * 128 * kMaxMultiplier <= 0x7FFFFFFF);

  TFBS_LOOP static void PackX(const XRows& rows, int height, uint32_t* to) {
    WithType(rows.x.dtype, [&](auto type) {
      const auto* x = rows.x.as<const decltype(type)>() + rows.start;
      // Where the microkernel is higher than the rows that are left, the last row is repeated.
      for (int row = 0; row < height; row += 2) {
        const int a = Min(row, rows.count - 1), b = Min(row + 1, rows.count - 1);
        PackPair(rows, x + a * rows.stride, x + b * rows.stride, rows.scales[a], rows.scales[b],
                 height, to + row * kWords);
      }
    });
  }

  template <int kRows, int>
  TFBS_LOOP static void Multiply(const PanelJob&, const MicrokernelArgs& given) {
    const MicrokernelArgs m = given;
    Bits sums[kRows][kPanelVectors] = {};
    uint32_t x_sums[kRows] = {};
    const int8_t* tile = static_cast<const int8_t*>(m.weights[0]);
    for (int i = 0; i < m.count; ++i, tile += kTileSize) {
      const uint32_t* x = m.x + m.sources[i] * m.x_tile;
      FetchAhead<kRows, 1, kWords, kTileSize>(m, i, x);
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half) {
        Bits w[2][kPanelVectors];
#pragma GCC unroll 4
        for (int j = 0; j < 2 * kPanelVectors; ++j) {
          w[j / kPanelVectors][j % kPanelVectors] =
              LoadRaw<Bits>(tile + half * kTileSize / 2 + 4 * j * kLanes, Full{});
        }
#pragma GCC unroll 12
        for (int row = 0; row < kRows; ++row) {
          const uint32_t* own = x + row * kWords;
          DotQuads(own + 2 * half, own + 4 + half, w, sums[row]);
          if (half) x_sums[row] += own[6];
        }
      }
    }
#pragma GCC unroll 12
    for (int j = 0; j < kRows * kPanelVectors; ++j) {
      const int row = j / kPanelVectors, v = j % kPanelVectors;
      KeepSums(m, row, v, Ints(sums[row][v] - kWeightOffset * x_sums[row]));
    }
  }

 private:
  // Gives a row's largest magnitude, and copies it as float32 with zeros to the end of its last
  // tile.
  template <class T>
  static float Peak(const T* x, int64_t inputs, float least, float* copy) {
    Vec peaks[kPanelVectors] = {Splat(least)};
    for (int64_t i = 0; i < inputs; i += kTileSide) {
      Prefetch(x + i, 2 * inputs * sizeof(T));
      CopyTileRow(x + i, inputs - i, copy + i);
#pragma GCC unroll 2
      for (int v = 0; v < kPanelVectors; ++v) {
        peaks[v] = LargerMagnitude(peaks[v], Abs(Load(copy + i + v * kLanes)));
      }
    }
    const float peak = Fold(LargerMagnitude(peaks[0], peaks[kPanelVectors - 1]), LargerMagnitude);
    return peak < 1e-30f ? 1e-30f : peak;
  }

  // Quantises and packs two rows at once: each half of a vector works on one row's tile.
  template <class T>
  static void PackPair(const XRows& rows, const T* first, const T* second, float& first_scale,
                       float& second_scale, int height, uint32_t* to) {
    using Eight = float __attribute__((vector_size(32)));
    const int64_t inputs = rows.inputs;
    float *const a = rows.scratch, *const b = a + RoundUp(inputs, kTileSide);
    const float peaks[2] = {Peak(first, inputs, rows.least_peak, a),
                            Peak(second, inputs, rows.least_peak, b)};
    constexpr float kPeakOverScale = kLevels * kMaxMultiplier / 4;
    first_scale =
        peaks[0] / kPeakOverScale + (peaks[0] - peaks[0]);  // NaN unless the row is finite
    second_scale = peaks[1] / kPeakOverScale + (peaks[1] - peaks[1]);
    const Eight inverse_scale =
        kPeakOverScale / Eight(_mm256_set_m128(_mm_set1_ps(peaks[1]), _mm_set1_ps(peaks[0])));
    const auto abs = [](Eight v) -> Eight { return _mm256_andnot_ps(_mm256_set1_ps(-0.0f), v); };
    const __m256i order = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, 8, 2, 10, 4, 12, 6, 14, 1, 9, 3, 11, 5, 13, 7, 15));
    for (int64_t i = 0; i < inputs; i += kTileSide, to += height * kWords) {
      Eight in[4];
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j)
        in[j] = Eight(_mm256_loadu2_m128(b + i + 4 * j, a + i + 4 * j)) * inverse_scale;
      // Each lane now gets one quad, with a member in each x[j]. The quads start at inputs 0, 2, 8
      // and 10, and their other members lie 1, 4 and 5 further on.
      const Eight x[4] = {
          _mm256_shuffle_ps(in[0], in[2], 0x88), _mm256_shuffle_ps(in[0], in[2], 0xDD),
          _mm256_shuffle_ps(in[1], in[3], 0x88), _mm256_shuffle_ps(in[1], in[3], 0xDD)};
      // With P and N the sizes of the positive and the negative sum, (P + N) + |P - N| is twice the
      // larger one. The 0.04 keeps a multiplier that is already whole from being rounded up.
      const Eight twice_larger_sum =
          (abs(x[0]) + abs(x[1])) + (abs(x[2]) + abs(x[3])) + abs((x[0] + x[1]) + (x[2] + x[3]));
      const Eight multiplier = _mm256_max_ps(
          _mm256_ceil_ps(twice_larger_sum * (0.5f / kLevels) - 0.04f), _mm256_set1_ps(1));
      const Eight factor = 1.0f / multiplier;
      __m256i q[4];
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) q[j] = _mm256_cvtps_epi32(x[j] * factor);
      // The rest narrows the values to bytes, and lays out the eight words of each row.
      const __m256i low = _mm256_packs_epi32(q[0], q[1]), high = _mm256_packs_epi32(q[2], q[3]);
      const __m256i bytes = _mm256_shuffle_epi8(_mm256_packs_epi16(low, high), order);
      __m256i multipliers = _mm256_cvtps_epi32(multiplier);
      multipliers = _mm256_packs_epi32(multipliers, multipliers);
      __m256i total = _mm256_madd_epi16(_mm256_add_epi16(low, high), multipliers);
      total = _mm256_add_epi32(total, _mm256_shuffle_epi32(total, 0x4E));
      total = _mm256_add_epi32(total, _mm256_shuffle_epi32(total, 0xB1));
      const __m256i rest =
          _mm256_blend_epi32(_mm256_shufflelo_epi16(multipliers, 0xD8), total, 0xCC);
      __m256i* const words = reinterpret_cast<__m256i*>(to);
      _mm256_storeu_si256(words, _mm256_permute2x128_si256(bytes, rest, 0x20));
      if (height > 1) _mm256_storeu_si256(words + 1, _mm256_permute2x128_si256(bytes, rest, 0x31));
    }
  }
};

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_INT8_QUADS_H_
