// The tile routine: the small matrix product behind the ops on unpacked weights (matmul,
// sampled_matmul, the convolutions and their gradients) and behind attention. Packed and grouped
// products have microkernels of their own; see panel_product.h.
//
// One operand is read in vectors. The other is read an element at a time with any strides, so it
// can be used in place, transposed or not.
#ifndef TFBS_CPU_KERNELS_TILE_H_
#define TFBS_CPU_KERNELS_TILE_H_

#include "cpu/simd/simd.h"

namespace tfbs::cpu::TFBS_ISA {

constexpr int kTileLanes = kTileVectors * kLanes;
#ifdef TFBS_HAS_PAIRS
constexpr bool kHasPairs = true;
#else
constexpr bool kHasPairs = false;
#endif

// One product in a list of them, such as a block of weights and the inputs that it reads.
struct Term {
  const float* vectors;
  const float* scalars;
  int64_t depth;
  const void* ahead;  // memory that a later call will want, fetched while this term is multiplied
};

// For column < columns and lane < lanes, rounded up to whole vectors:
//   sums[column * sums_step + lane] (+)= the sum over the terms, and over k < depth, of
//       vectors[vector_offset + k * vector_step + lane]
//       * scalars[k * scalar_step + column * column_step]
// The bits of a sum depend on its terms alone, not on its place in the tile.
struct TileProduct {
  const Term* terms;
  int count;
  bool pairs;       // each float is two bfloat16, for two values of k; needs kHasPairs
  bool accumulate;  // adds to `sums` instead of overwriting them
  int lanes;        // at most kTileLanes
  int64_t columns;
  int64_t vector_offset, vector_step;
  int64_t scalar_step, column_step;
  // If given, it replaces column * column_step. Not with pairs, and nothing is fetched ahead.
  const int64_t* column_offsets = nullptr;
  int64_t ahead_bytes;  // how much of `ahead` to fetch for each scalar
  float* sums;
  int64_t sums_step;
};

void MultiplyTile(const TileProduct& product);

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_TILE_H_
