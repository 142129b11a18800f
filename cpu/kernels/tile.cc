// The tile routine's microkernel, and the choice among its compiled shapes.
#include "cpu/kernels/tile.h"

namespace tfbs::cpu::TFBS_ISA {
namespace {

// How the scalars of neighbouring columns lie: side by side, at a stride, or at listed offsets.
enum class Spacing { kAdjacent, kStrided, kListed };

TFBS_INLINE Vec Spread(const float* scalar) {
  uint32_t word;  // a pair is aligned as a bfloat16 only
  __builtin_memcpy(&word, scalar, sizeof word);
  return Vec(Bits{} + word);
}

template <bool kPairs>
TFBS_INLINE Vec MultiplyAdd(Vec a, Vec b, Vec sum) {
#ifdef TFBS_HAS_PAIRS
  if (kPairs) return DotPairs(a, b, sum);
#endif
  return Fma(a, b, sum);
}

// The sums of kColumns columns stay in registers over all the terms.
template <bool kPairs, Spacing kSpacing, int kVectors, int kColumns>
TFBS_LOOP void MultiplyColumns(const TileProduct& p, int64_t first) {
  constexpr bool kListed = kSpacing == Spacing::kListed;
  const int64_t column_step = kListed ? 0 : kSpacing == Spacing::kAdjacent ? 1 : p.column_step;
  int64_t offsets[kColumns];
#pragma GCC unroll 8
  for (int c = 0; c < kColumns; ++c) {
    offsets[c] = kListed ? p.column_offsets[first + c] : c * column_step;
  }
  const int64_t vector_step = p.vector_step, scalar_step = p.scalar_step;
  const int64_t ahead_step = kColumns * p.ahead_bytes;
  Vec sums[kColumns * kVectors];
#pragma GCC unroll 32
  for (Vec& sum : sums) sum = Vec{};
  for (const Term* term = p.terms; term != p.terms + p.count; ++term) {
    const float* vectors = term->vectors + p.vector_offset;
    const float* scalars = term->scalars + first * column_step;
    int64_t ahead = reinterpret_cast<intptr_t>(term->ahead) + first * term->depth * p.ahead_bytes;
    for (int64_t k = term->depth; k > 0; --k) {
      Vec in[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) in[v] = Load(vectors + v * kLanes);
      if (!kListed) Prefetch(nullptr, ahead);
#pragma GCC unroll 32
      for (int i = 0; i < kColumns * kVectors; ++i) {
        sums[i] =
            MultiplyAdd<kPairs>(in[i % kVectors], Spread(scalars + offsets[i / kVectors]), sums[i]);
      }
      vectors += vector_step;
      scalars += scalar_step;
      ahead += ahead_step;
    }
  }
  const int64_t sums_step = p.sums_step;
  float* const out = p.sums + first * sums_step;
  const auto at = [&](int i) { return out + i / kVectors * sums_step + i % kVectors * kLanes; };
  if (p.accumulate) {
#pragma GCC unroll 32
    for (int i = 0; i < kColumns * kVectors; ++i) sums[i] += Load(at(i));
  }
#pragma GCC unroll 32
  for (int i = 0; i < kColumns * kVectors; ++i) Store(at(i), sums[i]);
}

#ifdef TFBS_HAS_DUPLICATING_LOADS
// One vector by 16 adjacent columns. Broadcasting a scalar for each product would be bound by the
// loads. So two neighbouring scalars are broadcast together, and meet the vector's even lanes and
// then its odd ones: ten loads for 16 products. A last shuffle gives each column its own vector.
template <bool kPairs>
TFBS_LOOP void MultiplyTwoColumnsPerLoad(const TileProduct& p, int64_t first) {
  constexpr int kColumns = 16;
  const int64_t vector_step = p.vector_step, scalar_step = p.scalar_step;
  const int64_t ahead_step = kColumns * p.ahead_bytes;
  Vec of_even[kColumns / 2] = {}, of_odd[kColumns / 2] = {};
  for (const Term* term = p.terms; term != p.terms + p.count; ++term) {
    const float* vectors = term->vectors + p.vector_offset;
    const float* scalars = term->scalars + first;
    int64_t ahead = reinterpret_cast<intptr_t>(term->ahead) + first * term->depth * p.ahead_bytes;
    for (int64_t k = term->depth; k > 0; --k) {
      const Vec even = LoadEvenTwice(vectors), odd = LoadOddTwice(vectors);
      Prefetch(nullptr, ahead);
#pragma GCC unroll 8
      for (int i = 0; i < kColumns / 2; ++i) {
        const Vec two = SplatTwo(scalars + 2 * i);
        of_even[i] = MultiplyAdd<kPairs>(even, two, of_even[i]);
        of_odd[i] = MultiplyAdd<kPairs>(odd, two, of_odd[i]);
      }
      vectors += vector_step;
      scalars += scalar_step;
      ahead += ahead_step;
    }
  }
  const int64_t sums_step = p.sums_step;
  const bool accumulate = p.accumulate;
  float* out = p.sums + first * sums_step;
  const auto keep = [&](Vec sum) {
    Store(out, accumulate ? sum + Load(out) : sum);
    out += sums_step;
  };
#pragma GCC unroll 8
  for (int i = 0; i < kColumns / 2; ++i) {
    keep(Shuffle<Runs<1, 0>>(of_even[i], of_odd[i], LaneIndices{}));
    keep(Shuffle<Runs<1, 1>>(of_even[i], of_odd[i], LaneIndices{}));
  }
}
#endif

// Does the columns from `first` on, kColumns at a time, and those left over in halves of that.
template <bool kPairs, Spacing kSpacing, int kVectors, int kColumns>
void MultiplyFrom(const TileProduct& p, int64_t first) {
  for (; first + kColumns <= p.columns; first += kColumns) {
    MultiplyColumns<kPairs, kSpacing, kVectors, kColumns>(p, first);
  }
  // Leftover columns are rare, and share the code for any stride.
  if constexpr (kColumns > 1) {
    constexpr Spacing kRest = kSpacing == Spacing::kListed ? kSpacing : Spacing::kStrided;
    if (first < p.columns) MultiplyFrom<kPairs, kRest, kVectors, kColumns / 2>(p, first);
  }
}

template <bool kPairs, int kVectors = kTileVectors>
void MultiplyLanes(const TileProduct& p) {
  if constexpr (kVectors > 1) {
    if (p.lanes <= (kVectors - 1) * kLanes) return MultiplyLanes<kPairs, kVectors - 1>(p);
  }
  // Two FMA units with a latency of four need eight sums. The column count is a power of two, as
  // block sizes are, that leaves registers for the vectors and a scalar.
  constexpr int kColumns = 9 * kVectors + 1 <= kRegisters ? 8 : 4;
  // Listed columns are a convolution's positions, of which there may be any number.
  constexpr int kListed = kVectors == 2 && kColumns == 4 ? 6 : kColumns;
  if (p.column_offsets) return MultiplyFrom<false, Spacing::kListed, kVectors, kListed>(p, 0);
  if (p.column_step != 1) return MultiplyFrom<kPairs, Spacing::kStrided, kVectors, kColumns>(p, 0);
  int64_t first = 0;
#ifdef TFBS_HAS_DUPLICATING_LOADS
  for (; kVectors == 1 && first + 16 <= p.columns; first += 16)
    MultiplyTwoColumnsPerLoad<kPairs>(p, first);
#endif
  MultiplyFrom<kPairs, Spacing::kAdjacent, kVectors, kColumns>(p, first);
}

}  // namespace

void MultiplyTile(const TileProduct& product) {
  if (product.pairs) return MultiplyLanes<kHasPairs>(product);
  MultiplyLanes<false>(product);
}

}  // namespace tfbs::cpu::TFBS_ISA
