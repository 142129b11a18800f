// The product on blocks for very few rows of x (a "gemv", after BLAS's matrix-vector product). Its
// speed is bound by reading the weights, so the lanes run along those.
#include "cpu/kernels/chunks.h"

namespace tfbs::cpu::TFBS_ISA {
namespace {

// The lanes are outputs.
template <int kVectors, class T, class Count>
TFBS_LOOP void GemvOutputs(const MatmulJob& job, const Chunk& chunk, const Chunk& next,
                           int64_t column, Count count, const float* x, float* sums) {
  // Independent sums, each over every kWays-th input, hide the latency of an FMA.
  constexpr int kWays = 4 / kVectors;
  const int64_t stride = job.lines.out_block;
  Vec totals[kVectors] = {};
  for (int i = 0; i < chunk.count; ++i) {
    const Chunk::Piece piece = chunk.pieces[i];
    const T* weights = job.args.weights.values.as<const T>() + piece.weight + column;
    const T* ahead = static_cast<const T*>(WeightsAhead(job, next, i)) + column;
    Vec ways[kWays][kVectors] = {};
    const auto add = [&](int64_t k, Vec(&way)[kVectors]) {
      const Vec in = Splat(x[piece.input + k]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        const int64_t at = k * stride + v * kLanes;
        if (v * kLanes * sizeof(T) % 64 == 0) Prefetch(ahead, at * sizeof(T));
        way[v] = Fma(Load(weights + at, count), in, way[v]);
      }
    };
    int64_t k = 0;
    for (; k + kWays <= piece.depth; k += kWays) {
#pragma GCC unroll 4
      for (int way = 0; way < kWays; ++way) add(k + way, ways[way]);
    }
    for (; k < piece.depth; ++k) add(k, ways[0]);
#pragma GCC unroll 4
    for (int j = 0; j < kWays * kVectors; ++j) {
      Vec& total = totals[j % kVectors];
      total = Fma(ways[j / kVectors][j % kVectors], Splat(piece.gate), total);
    }
  }
#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v) {
    float* const out = sums + column + v * kLanes;
    Store(out, chunk.first ? totals[v] : totals[v] + Load(out, count), count);
  }
}

// The weights are transposed, so the lanes are inputs, and are added up at the end.
template <class T>
TFBS_LOOP void GemvInputs(const MatmulJob& job, const Chunk& chunk, const Chunk& next,
                          int64_t column, const float* x, float* sums) {
  const int64_t stride = job.lines.in_block;
  const int columns = Lanes(chunk.columns - column);
  Vec totals[kLanes];
#pragma GCC unroll 16
  for (Vec& total : totals) total = Vec{};
  for (int i = 0; i < chunk.count; ++i) {
    const Chunk::Piece piece = chunk.pieces[i];
    const T* weights = job.args.weights.values.as<const T>() + piece.weight + column * stride;
    const T* ahead = static_cast<const T*>(WeightsAhead(job, next, i)) + column * stride;
    ForVectors(piece.depth, [&](int64_t k, auto n) {
      const Vec in = Load(x + piece.input + k, n) * piece.gate;
#pragma GCC unroll 16
      for (int c = 0; c < kLanes; ++c, k += stride) {
        if (c == columns) break;
        Prefetch(ahead, k * sizeof(T));
        totals[c] = Fma(Load(weights + k, n), in, totals[c]);
      }
    });
  }
  const Vec total = SumEach(totals);
  Store(sums + column, chunk.first ? total : total + Load(sums + column, columns), columns);
}

template <class T>
void GemvRow(const MatmulJob& job, const Chunk& chunk, const Chunk& next, const float* x,
             float* sums) {
  for (int64_t column = 0; column < chunk.columns; column += kLanes) {
    const int64_t left = chunk.columns - column;
    if (job.args.weights.transpose) {
      GemvInputs<T>(job, chunk, next, column, x, sums);
    } else if (left >= 4 * kLanes) {
      GemvOutputs<4, T>(job, chunk, next, column, Full{}, x, sums);
      column += 3 * kLanes;
    } else if (left >= 2 * kLanes) {
      GemvOutputs<2, T>(job, chunk, next, column, Full{}, x, sums);
      column += kLanes;
    } else {
      GemvOutputs<1, T>(job, chunk, next, column, Lanes(left), x, sums);
    }
  }
}

}  // namespace

void MultiplyGemv(const MatmulJob& job, const Chunk& chunk, const Chunk& next, const float* x,
                  float* sums) {
  for (int64_t row = 0; row < job.args.rows; ++row) {
    WithType(job.args.weights.values.dtype, [&](auto type) {
      GemvRow<decltype(type)>(job, chunk, next, x + row * job.lines.inputs,
                              sums + row * job.span + chunk.column - chunk.span_begin);
    });
  }
}

}  // namespace tfbs::cpu::TFBS_ISA
