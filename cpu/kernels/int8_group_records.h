// Quantises x for int8_direct.h. Each group of one or two tiles of inputs becomes a GroupRecord,
// with a scale of its own. So nothing depends on the row that a group is in.
#ifndef TFBS_CPU_KERNELS_INT8_GROUP_RECORDS_H_
#define TFBS_CPU_KERNELS_INT8_GROUP_RECORDS_H_

#include "cpu/kernels/int8_lane_packing.h"

namespace tfbs::cpu::TFBS_ISA {

// Lanes from the first (kHalf = 0) or the second half of two vectors, from each in turn.
template <int kHalf>
struct InTurn {
  static constexpr int From(int i) { return i % 2 * kLanes + kHalf * kLanes / 2 + i / 2; }
};

// Writes 16 records. `load(tile)` gives each of their tiles.
template <int kTiles, class LoadTile>
TFBS_INLINE void WriteRecords(LoadTile load, GroupRecord<kTiles>* to) {
  Vec square[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    square[i] = Abs(load(kTiles * i));
    if (kTiles == 2) square[i] = LargerMagnitude(square[i], Abs(load(2 * i + 1)));
  }
  // With a lower floor, a scale would be subnormal.
  const Vec peaks = LargerMagnitude(FoldEach(square, LargerMagnitude), Splat(1e-33f));
  Vec factors = 127 / peaks;
  asm("" : "+m"(factors));  // A broadcast from memory needs no shuffle.

  // Each of these vectors has the words of four tiles.
  Vec sums[4 * kTiles];
#pragma GCC unroll 2
  for (int part = 0; part < kTiles; ++part) {
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      const int tile = part * kLanes + i;
      square[i / 4 + i % 4 * 4] = Fma(load(tile), Splat(factors[tile / kTiles]), Splat(kRounder));
    }
    JoinIntoWords(square);
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      Vec words = square[i];
      sums[4 * part + i] = Vec(Dot4(Bits(words), Bits{} + kWeightOffset * 0x01010101u, Bits{}));
      asm("" : "+m"(words));
      constexpr int kRecords = 4 / kTiles, kBytes = sizeof to->values;
#pragma GCC unroll 4
      for (int j = 0; j < kRecords; ++j) {
        __builtin_memcpy(to[(4 * part + i) * kRecords + j].values,
                         reinterpret_cast<const char*>(&words) + j * kBytes, kBytes);
      }
    }
  }
  // Adds neighbouring lanes until each group has one.
#pragma GCC unroll 3
  for (int left = 2 * kTiles; left > 0; left /= 2) {
#pragma GCC unroll 4
    for (int i = 0; i < left; ++i) {
      const Vec a = sums[2 * i], b = sums[2 * i + 1];
      sums[i] = Vec(Bits(Shuffle<EveryOther<0>>(a, b, LaneIndices{})) +
                    Bits(Shuffle<EveryOther<1>>(a, b, LaneIndices{})));
    }
  }
  // The second term is zero for a finite group, and makes any other's scale NaN.
  const Vec scales = peaks * (1 / (127 * kRecordHeadroom)) + (peaks - peaks);
  const Vec corrections = Vec(-Bits(sums[0]));
  // A record ends with those two, which are copied together.
  Vec endings[2] = {Shuffle<InTurn<0>>(scales, corrections, LaneIndices{}),
                    Shuffle<InTurn<1>>(scales, corrections, LaneIndices{})};
  asm("" : "+m"(endings));
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    __builtin_memcpy(reinterpret_cast<char*>(to + i + 1) - 8,
                     reinterpret_cast<const char*>(endings) + 8 * i, 8);
  }
}

// Quantises `count` groups, and fills `to` with zeros up to a multiple of 16 records.
template <int kTiles, class T>
TFBS_LOOP void QuantizeGroups(const T* x, int64_t count, GroupRecord<kTiles>* to) {
  constexpr int kElements = kLanes * kTiles * kTileSide, kAheadBytes = 4096;
  for (; count >= kLanes; count -= kLanes, x += kElements, to += kLanes) {
#pragma GCC unroll 32
    for (unsigned i = 0; i < kElements * sizeof(T); i += kCacheLineBytes)
      Prefetch(x, kAheadBytes + i);
    WriteRecords([x](int tile) { return Load(x + tile * kTileSide); }, to);
  }
  if (count == 0) return;
  const int tiles = count * kTiles;
  WriteRecords([x, tiles](int tile) { return tile < tiles ? Load(x + tile * kTileSide) : Vec{}; },
               to);
}

// The same for the groups of x from `first` on.
template <int kTiles>
void QuantizeGroups(Input x, int64_t first, int64_t count, GroupRecord<kTiles>* to) {
  WithType(x.dtype, [&](auto type) {
    QuantizeGroups(x.as<const decltype(type)>() + first * kTiles * kTileSide, count, to);
  });
}

// The kernel of a task that quantises a part of all the images.
template <int kTiles>
void QuantizeImages(const DirectInt8Job& job, int64_t task, int) {
  const int64_t sets = CeilDiv(job.groups, kLanes);
  const int64_t first = sets * task / job.parts * kLanes;
  const int64_t end = Min(sets * (task + 1) / job.parts * kLanes, job.groups);
  auto* const records = reinterpret_cast<GroupRecord<kTiles>*>(job.images);
  QuantizeGroups(job.panels.args.x, first, end - first, records + first);
}

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_INT8_GROUP_RECORDS_H_
