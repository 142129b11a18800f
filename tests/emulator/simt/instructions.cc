#include "tests/emulator/simt/instructions.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "tests/emulator/simt/fragments.h"
#include "tests/emulator/simt/memory.h"

namespace simt {
namespace {

// To a format with these fields. Anything too large, infinity included, becomes `largest`.
template <int kExponentBits, int kFractionBits>
uint32_t Narrow(float value, uint32_t largest) {
  constexpr int kSignBit = kExponentBits + kFractionBits;
  constexpr int kLowest = 2 - (1 << (kExponentBits - 1));  // the exponent of denormals
  if (std::isnan(value)) return (1u << kSignBit) - 1;
  const uint32_t bits = BitCast<uint32_t>(value);
  const int exponent = std::max(static_cast<int>(bits >> 23 & 0xFF) - 127, kLowest);
  const double per_step = BitCast<double>(uint64_t(1023 + kFractionBits - exponent) << 52);
  const double steps = std::min(std::fabs(value) * per_step, 1e6) + 0x1p52 - 0x1p52;
  const uint32_t magnitude = ((exponent - kLowest) << kFractionBits) + static_cast<uint32_t>(steps);
  return bits >> 31 << kSignBit | std::min(magnitude, largest);
}

void CheckAligned(const char* what, const void* address) {
  if (reinterpret_cast<uintptr_t>(address) % 16)
    Fault("misaligned address %p in %s", address, what);
}

void CheckShared(const char* what, const void* address) {
  CheckAligned(what, address);
  const ptrdiff_t offset = static_cast<const char*>(address) - current.shared;
  if (offset < 0 || size_t(offset) + 16 > current.shared_bytes) {
    Fault("%s at offset %td is outside shared memory", what, offset);
  }
}

template <class Operands>
void RequireWholeWarp(const char* what, Operands* const* lanes) {
  if (std::count(lanes, lanes + kWarp, nullptr)) Fault("%s needs all the lanes of a warp", what);
}

struct Exchange {
  uint64_t bits;
  int source;
  uint64_t* result;
};

void ExecuteNothing(int* const*) {}

void ExecuteShuffle(Exchange* const* lanes) {
  for (int i = 0; i < kWarp; ++i) {
    if (!lanes[i]) continue;
    const Exchange* source = lanes[lanes[i]->source];
    *lanes[i]->result = source ? source->bits : ~uint64_t{0};
  }
}

void ExecuteBallot(Exchange* const* lanes) {
  uint64_t votes = 0;
  for (int i = 0; i < kWarp; ++i) votes |= lanes[i] ? lanes[i]->bits << i : 0;
  for (int i = 0; i < kWarp; ++i) {
    if (lanes[i]) *lanes[i]->result = votes;
  }
}

struct MatrixLoad {
  uint16_t* values;
  const uint16_t* row;
};

template <bool kTranspose>
void ExecuteLoadMatrices(MatrixLoad* const* lanes) {
  RequireWholeWarp("ldmatrix", lanes);
  for (int lane = 0; lane < kWarp; ++lane) {
    for (int value = 0; value < 8; ++value) {
      const Place at = PlaceInMatrices(kTranspose, lane, value);
      lanes[lane]->values[value] = lanes[at.row]->row[at.column];
    }
  }
}

struct Fragments {
  float* c;
  const uint32_t* a;
  uint32_t b[2];
};

template <Format kFormat>
float Element(const uint32_t* words, int i) {
  if (kFormat == Format::kTf32) return BitCast<float>(words[i] & 0xFFFFE000);
  const uint16_t bits = words[i / 2] >> i % 2 * 16;
  return kFormat == Format::kHalf ? HalfToFloat(bits) : BitCast<float>(uint32_t{bits} << 16);
}

template <Format kFormat>
void ExecuteMma(Fragments* const* lanes) {
  constexpr int kPack = kFormat == Format::kTf32 ? 1 : 2, kDepth = 8 * kPack;
  RequireWholeWarp("mma", lanes);
  float a[16][kDepth], b[kDepth][8], product[16][8];
  for (int lane = 0; lane < kWarp; ++lane) {
    for (int value = 0; value < 4 * kPack; ++value) {
      const Place at = PlaceInA<kPack>(lane, value);
      a[at.row][at.column] = Element<kFormat>(lanes[lane]->a, value);
    }
    for (int value = 0; value < 2 * kPack; ++value) {
      const Place at = PlaceInB<kPack>(lane, value);
      b[at.row][at.column] = Element<kFormat>(lanes[lane]->b, value);
    }
  }
  for (int m = 0; m < 16; ++m) {
    using Quad = float __attribute__((vector_size(16), aligned(4)));
    Quad sums[2] = {};
    for (int k = 0; k < kDepth; ++k) {
      for (int i = 0; i < 2; ++i) sums[i] += a[m][k] * reinterpret_cast<const Quad*>(b[k])[i];
    }
    std::memcpy(product[m], sums, sizeof(sums));
  }
  for (int lane = 0; lane < kWarp; ++lane) {
    for (int value = 0; value < 4; ++value) {
      const Place at = PlaceInC(lane, value);
      lanes[lane]->c[value] += product[at.row][at.column];
    }
  }
}

struct Int8Fragments {
  int* c;
  int8_t a[8], b[4];
};

void ExecuteMmaInt8(Int8Fragments* const* lanes) {
  RequireWholeWarp("mma", lanes);
  int a[16][16], b[16][8];
  for (int lane = 0; lane < kWarp; ++lane) {
    for (int value = 0; value < 8; ++value) {
      const Place in_a = PlaceInA<4>(lane, value), in_b = PlaceInB<4>(lane, value % 4);
      a[in_a.row][in_a.column] = lanes[lane]->a[value];
      b[in_b.row][in_b.column] = lanes[lane]->b[value % 4];
    }
  }
  for (int lane = 0; lane < kWarp; ++lane) {
    for (int value = 0; value < 4; ++value) {
      const Place at = PlaceInC(lane, value);
      for (int k = 0; k < 16; ++k) lanes[lane]->c[value] += a[at.row][k] * b[k][at.column];
    }
  }
}

}  // namespace

float HalfToFloat(uint16_t bits) {
  const uint32_t fields = (bits & 0x7FFF) << 13, sign = uint32_t{bits} >> 15 << 31;
  const float magnitude = (bits & 0x7C00) == 0x7C00 ? BitCast<float>(fields | 0x7F800000)
                          : bits & 0x7C00           ? BitCast<float>(fields + (112 << 23))
                                                    : (bits & 0x3FF) * 0x1p-24f;
  return BitCast<float>(BitCast<uint32_t>(magnitude) | sign);
}

uint32_t FloatToHalf(float value) { return Narrow<5, 10>(value, 0x7C00); }
uint32_t FloatToBFloat16(float value) { return Narrow<8, 7>(value, 0x7F80); }
uint32_t FloatToFloat8(float value) { return Narrow<4, 3>(value, 0x7E); }

void SyncWarp(uint32_t mask) { Together<int, ExecuteNothing>(0, kWarp, mask); }

uint64_t Shuffle(uint32_t mask, uint64_t bits, int source_lane) {
  Together<Exchange, ExecuteShuffle>({bits, source_lane & (kWarp - 1), &bits}, kWarp, mask);
  return bits;
}

uint32_t Ballot(uint32_t mask, bool vote) {
  uint64_t votes;
  Together<Exchange, ExecuteBallot>({vote, 0, &votes}, kWarp, mask);
  return votes;
}

void CopyAsync(void* shared, const void* global, bool valid) {
  static constexpr char kZeros[16] = {};
  CheckShared("cp.async", shared);
  if (valid) CheckAligned("cp.async", global);
  const Deferred copy = {[](const Deferred& self) { std::memcpy(self.target, self.source, 16); },
                         shared, valid ? global : kZeros};
  if (current.chip < 80) return copy.apply(copy);
  std::memset(shared, kPoison, 16);
  Defer(copy);
}

void LoadMatrices(bool transpose, uint32_t* registers, const void* row) {
  CheckShared("ldmatrix", row);
  const MatrixLoad load = {reinterpret_cast<uint16_t*>(registers),
                           static_cast<const uint16_t*>(row)};
  transpose ? Together<MatrixLoad, ExecuteLoadMatrices<true>>(load)
            : Together<MatrixLoad, ExecuteLoadMatrices<false>>(load);
}

void Mma(Format format, float* c, const uint32_t* a, uint32_t b0, uint32_t b1) {
  const Fragments own = {c, a, {b0, b1}};
  if (format == Format::kHalf) return Together<Fragments, ExecuteMma<Format::kHalf>>(own);
  if (current.chip < 80) Fault("this mma needs compute capability 8.0");
  if (format == Format::kTf32) return Together<Fragments, ExecuteMma<Format::kTf32>>(own);
  Together<Fragments, ExecuteMma<Format::kBFloat16>>(own);
}

void MmaInt8(int* c, uint32_t a0, uint32_t a1, uint32_t b) {
  Int8Fragments own = {c, {}, {}};
  std::memcpy(own.a, &a0, 4);
  std::memcpy(own.a + 4, &a1, 4);
  std::memcpy(own.b, &b, 4);
  Together<Int8Fragments, ExecuteMmaInt8>(own);
}

}  // namespace simt
