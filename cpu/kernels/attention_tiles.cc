// Makes tiles of scores and multiplies by them, mostly through the tile routine of tile.h.
#include "cpu/kernels/attention_tiles.h"

#include "cpu/kernels/activation.h"

namespace tfbs::cpu::TFBS_ISA {
namespace {

// The tile routine, for any number of lanes.
void MultiplyAllLanes(TileProduct product) {
  for (int left = product.lanes; left > 0; left -= product.lanes) {
    // A last call with a single vector would be bound by its loads.
    const bool halve = left > kTileLanes && left <= kTileLanes + kLanes;
    product.lanes = halve ? RoundUp(left / 2, kLanes) : Min(left, kTileLanes);
    MultiplyTile(product);
    product.vector_offset += product.lanes;
    product.sums += product.lanes;
  }
}

// Dot products with the lanes along the head, so that the keys are read as they lie.
TFBS_LOOP void DotKeys(FloatRows queries, int count, FloatRows keys, int size, ScoreTile& tile) {
  for (int first = 0; first < tile.keys; first += kLanes) {
    const int last = Lanes(tile.keys - first) - 1;
    for (int row = 0; row < count; ++row) {
      Vec dots[kLanes];
#pragma GCC unroll 16
      for (Vec& dot : dots) dot = Vec{};
      for (int i = 0; i < size; i += kLanes) {
        const Vec query = Load(queries.data + row * queries.step + i);
        const float* key = keys.data + first * keys.step + i;
#pragma GCC unroll 16
        for (int k = 0; k < kLanes; ++k) {
          dots[k] = Fma(query, Load(key), dots[k]);
          key += k < last ? keys.step : 0;
        }
      }
      Store(tile.at[row] + first, SumEach(dots));
    }
  }
}

TFBS_LOOP void Cap(float cap, int rows, ScoreTile& tile, float (*slopes)[kSide]) {
  const float inverse = 1 / cap;
  for (int row = 0; row < rows; ++row) {
    for (int i = 0; i < tile.keys; i += kLanes) {
      const Vec share = Tanh(Load(tile.at[row] + i) * inverse);
      Store(tile.at[row] + i, share * cap);
      if (slopes) Store(slopes[row] + i, Fma(-share, share, Splat(1)));
    }
  }
}

TFBS_LOOP void SumSkippingZeros(const WeightedRows& rows) {
  for (int row = 0; row < rows.count; ++row) {
    for (int i = 0; i < rows.size; i += kLanes) {
      Vec sum{};
      for (const Term* term = rows.terms; term != rows.terms + rows.tiles; ++term) {
        for (int k = 0; k < term->depth; ++k) {
          const float weight = term->scalars[rows.transposed ? k * kSide + row : row * kSide + k];
          if (weight == 0) continue;
          sum = Fma(Load(term->vectors + k * rows.vector_step + i), Splat(weight), sum);
        }
      }
      float* const to = rows.sums + row * rows.sums_step + i;
      Store(to, rows.accumulate ? sum + Load(to) : sum);
    }
  }
}

}  // namespace

TFBS_LOOP bool MayLeak(const ScoreTile& tile, FloatRows keys, int size) {
  if (!tile.masked) return false;
  // NaN and the infinities have an exponent of all ones. Adding one to that carries into the sign.
  Bits carries{};
  for (int key = 0; key < tile.keys; ++key) {
    for (int i = 0; i < size; i += kLanes) {
      carries |= (Bits(Load(keys.data + key * keys.step + i)) & 0x7F800000) + 0x00800000;
    }
  }
  return Sum(carries >> 31 != 0 ? Splat(1) : Vec{}) > 0;
}

TFBS_LOOP void FillUnseen(const ScoreTile& tile, int rows, float fill,
                          float (&values)[kSide][kSide]) {
  const Bits lane_bits = (Bits{} + 1) << Bits(Iota());
  for (int row = 0; row < rows; ++row) {
    const Bits seen = Bits{} + tile.bits[row];
#pragma GCC unroll 8
    for (int i = 0; i < kSide; i += kLanes) {
      Store(values[row] + i, (seen & lane_bits << i) != 0 ? Load(values[row] + i) : Splat(fill));
    }
  }
}

Scorer::Scorer(const AttentionShared& job, int64_t example)
    : job_(job),
      visibility_{job.in, job.mask, job.summaries, example, QueryOffset(job.in, example)} {}

__attribute__((noinline)) Coverage Scorer::Classify(const QueryRows& rows, Span keys) const {
  bool any = false, all = true;
  for (int h = 0; h < (job_.mask.programs > 1 || job_.in.dynamic.heads > 1 ? rows.heads : 1); ++h) {
    const Coverage coverage = visibility_.Classify(rows.head + h, rows.span(), keys);
    any |= coverage != kEmpty, all &= coverage == kFull;
  }
  return Covers(any, all);
}

bool Scorer::Open(const QueryRows& rows, int key, int keys, ScoreTile& tile) const {
  const Coverage coverage = Classify(rows, {key, key + keys - 1});
  if (coverage == kEmpty) return false;
  tile.key = key, tile.keys = keys;
  tile.masked = coverage != kFull || keys < kSide;
  if (!tile.masked) return true;
  const uint32_t present = BitRange(0, keys - 1);
  uint32_t any = 0;
  rows.ForEach([&](int row, int head, int query) {
    any |= tile.bits[row] = visibility_.Bits(head, query, key) & present;
  });
  return any != 0;
}

void Scorer::Score(const QueryRows& rows, const float* queries, FloatRows keys, ScoreTile& tile,
                   float (*slopes)[kSide]) const {
  const FloatRows packed{queries, job_.key_step};
  if (job_.is_gemv) {
    DotKeys(packed, rows.count(), keys, job_.in.key_size, tile);
  } else {
    MultiplyIntoTile(packed, rows.count(), keys, job_.in.key_size, tile.keys, tile.at);
  }
  if (job_.in.soft_cap != 0) Cap(job_.in.soft_cap, rows.count(), tile, slopes);
  if (job_.in.bias) AddBias(rows, tile);
  if (tile.masked) FillUnseen(tile, rows.count(), -kInfinity, tile.at);
}

TFBS_LOOP void Scorer::AddBias(const QueryRows& rows, ScoreTile& tile) const {
  const Input bias = job_.in.bias;
  const bool by_key = job_.in.bias_strides[3] != 0;
  rows.ForEach([&](int row, int head, int query) {
    const int64_t start = BiasIndex(head, query);
    float* scores = tile.at[row];
    ForVectors(tile.keys, [&](int64_t i, auto n) {
      const Vec term =
          by_key ? Load(bias, start + tile.key + i, n) : Splat(Load(bias, start, 1)[0]);
      Store(scores + i, Load(scores + i) + term);
    });
  });
}

FloatRows PackWholeVectors(const Window& from, float scale, float* to, int64_t step) {
  // Whatever the idle lanes held might be subnormal, and slow.
  for (int64_t row = 0; from.columns % kLanes != 0 && row < from.rows; ++row) {
    Store(to + row * step + from.columns / kLanes * kLanes, Vec{});
  }
  PackRows(from, scale, to, step);
  return {to, step};
}

TFBS_LOOP void WriteRow(const float* row, int size, float scale, Output to, int64_t index) {
  ForVectors(size, [=](int64_t i, auto n) { Store(to, index + i, Load(row + i, n) * scale, n); });
}

void MultiplyIntoTile(FloatRows rows, int count, FloatRows columns, int depth, int keys,
                      float (&to)[kSide][kSide]) {
  const Term term{columns.data, rows.data, depth, rows.data};
  TileProduct product{};
  product.terms = &term;
  product.count = 1;
  product.lanes = keys;
  product.columns = count;
  product.vector_step = columns.step;
  product.scalar_step = 1;
  product.column_step = rows.step;
  product.sums = to[0];
  product.sums_step = kSide;
  MultiplyAllLanes(product);
}

void SumWeightedRows(const WeightedRows& rows) {
  if (rows.skip_zeros) return SumSkippingZeros(rows);
  TileProduct product{};
  product.terms = rows.terms;
  product.count = rows.tiles;
  product.accumulate = rows.accumulate;
  product.lanes = rows.size;
  product.columns = rows.count;
  product.vector_step = rows.vector_step;
  product.scalar_step = rows.transposed ? kSide : 1;
  product.column_step = rows.transposed ? 1 : kSide;
  product.sums = rows.sums;
  product.sums_step = rows.sums_step;
  MultiplyAllLanes(product);
}

}  // namespace tfbs::cpu::TFBS_ISA
