// The weight format (see panel_product.h) for float32, float16 and bfloat16. The weights are either
// packed tiles or, in a grouped product, a plain matrix.
#ifndef TFBS_CPU_KERNELS_FLOAT_FORMAT_H_
#define TFBS_CPU_KERNELS_FLOAT_FORMAT_H_

#include "cpu/kernels/paired_sums.h"
#include "cpu/kernels/panel_product.h"

namespace tfbs::cpu::TFBS_ISA {

// The operands of MultiplyWords, for weights of type T.
template <class T>
struct FloatOperands {
  using Sum = Vec;
  using Element = T;
  static constexpr int kWords = kTileSide, kSourceBytes = kTileSize * sizeof(T);

  static Vec Weights(const T* tile, int input, int v) {
    return Load(tile + input * kTileSide + v * kLanes);
  }
  static Vec Broadcast(const uint32_t* x) { return Splat(*reinterpret_cast<const float*>(x)); }
  static Vec MultiplyAdd(Vec x, Vec w, Vec sum) { return Fma(x, w, sum); }
};

// The microkernel for a lone panel of one vector, with weights of type T.
template <class T, int kRows>
TFBS_LOOP void MultiplyLonePanel(const MicrokernelArgs& given) {
  const MicrokernelArgs m = given;
  PairedSums<kRows> sums;
  const T* tile = static_cast<const T*>(m.weights[0]);
  for (int i = 0; i < m.count; ++i, tile += kTileSize) {
    const uint32_t* const words = m.x + m.sources[i] * m.x_tile;
    FetchAhead<kRows, 1, kTileSide, kTileSize * sizeof(T)>(m, i, words);
    const float* const x = reinterpret_cast<const float*>(words);
#pragma GCC unroll 8
    for (int input = 0; input < kTileSide; input += 2) {
      sums.Add(Load(tile + input * kTileSide), Load(tile + (input + 1) * kTileSide),
               [=](int row) { return x + row * kTileSide + input; });
    }
  }
#pragma GCC unroll 12
  for (int row = 0; row < kRows; ++row) KeepSums(m, row, 0, sums.Total(row));
}

struct Floats : FormatDefaults<kBroadcastRows> {
  static constexpr bool kJoins = kMostJoined > 1;
  static constexpr int kWords = kTileSide;
  static constexpr int kChunkTiles = PanelJob::kChunkBytes / (4 * kTileSize);

  TFBS_LOOP static void PackX(const XRows& given, int height, uint32_t* words) {
    float* to = reinterpret_cast<float*>(words);
    const int64_t inputs = given.inputs, stride = given.stride;
    const int rows = given.count;
    WithType(given.x.dtype, [&](auto type) {
      const auto* x = given.x.as<const decltype(type)>() + given.start;
      for (int64_t input = 0; input < inputs; input += kTileSide, to += height * kTileSide) {
        if (given.transposed) {
          Transposed(x + input * stride, stride, inputs - input, rows, height, to);
          continue;
        }
        for (int row = 0; row < height; ++row) {
          const auto* from = x + Min(row, rows - 1) * stride + input;
          // The next rows follow these in memory, and are fetched in its order.
          const int64_t next = height * (stride + input) + row * kTileSide;
          PrefetchToL2(reinterpret_cast<uintptr_t>(x) + next * sizeof *x);
          CopyTileRow(from, row < rows ? inputs - input : 0, to + row * kTileSide);
        }
      }
    });
  }

  // to[i, k] = from[k * stride + i] for k < depth and i < width, and zero in the rest of its rows.
  template <class T>
  static void Transposed(const T* from, int64_t stride, int64_t depth, int width, int height,
                         float* to) {
    for (int first = 0; first < height; first += kLanes) {
      const int count = Max(0, Lanes(width - first));
      for (int k = 0; k < kTileSide; k += kLanes) {
        Vec square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          square[i] = count && k + i < depth ? Load(from + (k + i) * stride + first, count) : Vec{};
        }
        Transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          if (first + i < height) Store(to + (first + i) * kTileSide + k, square[i]);
        }
      }
    }
  }

  // A plain matrix (no job.starts) is always staged. Packed 16-bit weights are converted only if
  // several calls of the microkernel will read them.
  static bool Stages(const PanelJob& job, const RowBlock& block) {
    return !job.starts || (job.args.weights.values.dtype != DType::kFloat32 && block.rows > kMr);
  }

  // Copies a chunk as float32 tiles.
  TFBS_LOOP static bool Stage(const PanelJob& job, const RowBlock& block, const PanelChunk& chunk,
                              void* staged) {
    if (!Stages(job, block)) return false;
    const Weights& weights = job.args.weights;
    const int64_t stride = job.starts ? kTileSide : job.weights_stride;
    const int64_t depth = chunk.count * kTileSide;
    const int64_t inputs = job.starts ? depth : block.inputs - chunk.first * kTileSide;
    const int outputs =
        job.starts ? kTileSide : Min<int64_t>(kTileSide, job.outputs - chunk.panel * kTileSide);
    float* const to = static_cast<float*>(staged);
    WithType(weights.values.dtype, [&](auto type) {
      const auto* from = reinterpret_cast<const decltype(type)*>(chunk.weights);
      for (int64_t k = 0; weights.transpose && k < depth; k += kTileSide) {
        Transposed(from + k, stride, outputs, Min<int64_t>(inputs - k, kTileSide), kTileSide,
                   to + k * kTileSide);
      }
      for (int64_t k = 0; !weights.transpose && k < depth; ++k) {
        CopyTileRow(from + Min(k, inputs - 1) * stride, k < inputs ? outputs : 0,
                    to + k * kTileSide);
      }
    });
    return true;
  }

  // A copy by itself waits for memory, while the microkernel's stores hide behind its products.
  // Only the highest microkernel can do that, and only for whole tiles of a plain float32 matrix.
  static bool StagesInFirstCall(const PanelJob& job, const RowBlock& block, const PanelChunk& chunk,
                                int panels) {
    const Weights& weights = job.args.weights;
    return !job.starts && !weights.transpose && weights.values.dtype == DType::kFloat32 &&
           block.rows >= kMr && (chunk.first + chunk.count) * kTileSide <= block.inputs &&
           (chunk.panel + panels) * kTileSide <= job.outputs;
  }

  static bool MayJoin(const PanelJob& job, const RowBlock& block) {
    if (job.panels_are_mostly_lone) return false;
    return job.args.weights.values.dtype == DType::kFloat32 || Stages(job, block);
  }

  template <int kRows, int kPanels>
  static void Multiply(const PanelJob& job, const MicrokernelArgs& m) {
    if constexpr (kRows == (kPanels == 4 ? kMr / 2 : kMr)) {
      if (m.unstaged) return MultiplyWords<FloatOperands<float>, kRows, kPanels, true>(m);
    }
    if constexpr (kPanels > 1) return MultiplyWords<FloatOperands<float>, kRows, kPanels>(m);
    WithType(m.staged ? DType::kFloat32 : job.args.weights.values.dtype, [&](auto type) {
      using T = decltype(type);
      if constexpr (kPanelVectors == 1 && kRows > 1) {
        if (job.panels_are_mostly_lone) return MultiplyLonePanel<T, kRows>(m);
      }
      MultiplyWords<FloatOperands<T>, kRows, 1>(m);
    });
  }
};

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_FLOAT_FORMAT_H_
