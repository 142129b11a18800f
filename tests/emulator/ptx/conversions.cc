// cvt between integers, floats and the narrow floats, and cvta, which leaves a global address as it
// is.
#include <algorithm>
#include <cmath>
#include <limits>

#include "tests/emulator/ptx/float_formats.h"
#include "tests/emulator/ptx/lanewise.h"

namespace ptx {
namespace {

template <class To, class From>
To Cast(From value) {
  return static_cast<To>(value);
}

float ToNearest(float value) { return std::nearbyint(value); }
float TowardsZero(float value) { return std::trunc(value); }
float Upwards(float value) { return std::ceil(value); }
float Downwards(float value) { return std::floor(value); }

// Saturates, and makes zero of NaN.
template <class To, float (*kRound)(float)>
To ToInteger(float value) {
  using Limits = std::numeric_limits<To>;
  return std::isnan(value) ? 0 : std::clamp<double>(kRound(value), Limits::min(), Limits::max());
}

// Rounds to nearest even in a format with these fields. Anything too large becomes `largest`.
template <int kExponentBits, int kFractionBits>
uint32_t Narrow(float value, uint32_t largest) {
  constexpr int kSignBit = kExponentBits + kFractionBits;
  constexpr int kLowest = 2 - (1 << (kExponentBits - 1));  // the exponent of denormals
  if (std::isnan(value)) return (1u << kSignBit) - 1;
  const uint32_t bits = BitCast<uint32_t>(value);
  const int exponent = std::max(static_cast<int>(bits >> 23 & 0xFF) - 127, kLowest);
  const double per_step = BitCast<double>(uint64_t(1023 + kFractionBits - exponent) << 52);
  const double steps = std::nearbyint(std::min(std::fabs(value) * per_step, 1e6));
  const uint32_t magnitude = ((exponent - kLowest) << kFractionBits) + static_cast<uint32_t>(steps);
  return bits >> 31 << kSignBit | std::min(magnitude, largest);
}

uint32_t ToHalf(float value) { return Narrow<5, 10>(value, 0x7C00); }
uint32_t ToBFloat16(float value) { return Narrow<8, 7>(value, 0x7F80); }
uint32_t ToFloat8(float value) { return Narrow<4, 3>(value, 0x7E); }
uint32_t ToTf32(float value) { return Narrow<8, 10>(value, 0x3FC00) << 13; }

uint32_t ToTf32TiesAway(float value) {
  return std::isfinite(value) ? (BitCast<uint32_t>(value) + 0x1000) & 0xFFFFE000 : ToTf32(value);
}

template <uint32_t (*kNarrow)(float), int kWidth>
uint32_t ToPair(float high, float low) {
  return kNarrow(high) << kWidth | kNarrow(low);
}

template <class From>
void DefineFromInteger(InstructionSet& set, const std::string& from) {
  DefineLanewise<Cast<int16_t, From>>(set, "cvt.s16." + from);
  DefineLanewise<Cast<uint16_t, From>>(set, "cvt.u16." + from);
  DefineLanewise<Cast<int32_t, From>>(set, "cvt.s32." + from);
  DefineLanewise<Cast<uint32_t, From>>(set, "cvt.u32." + from);
  DefineLanewise<Cast<uint64_t, From>>(set, "cvt.{s64,u64}." + from);
  DefineLanewise<Cast<float, From>>(set, "cvt.rn.f32." + from);
}

template <float (*kRound)(float)>
void DefineRounding(InstructionSet& set, const std::string& mode) {
  DefineLanewise<kRound>(set, "cvt." + mode + ".f32.f32");
  DefineLanewise<ToInteger<int32_t, kRound>>(set, "cvt." + mode + ".s32.f32");
  DefineLanewise<ToInteger<uint32_t, kRound>>(set, "cvt." + mode + ".u32.f32");
}

}  // namespace

void DefineConversions(InstructionSet& set) {
  DefineFromInteger<int8_t>(set, "s8");
  DefineFromInteger<int16_t>(set, "s16");
  DefineFromInteger<uint16_t>(set, "u16");
  DefineFromInteger<int32_t>(set, "s32");
  DefineFromInteger<uint32_t>(set, "u32");
  DefineFromInteger<int64_t>(set, "s64");
  DefineFromInteger<uint64_t>(set, "u64");

  DefineRounding<ToNearest>(set, "rni");
  DefineRounding<TowardsZero>(set, "rzi");
  DefineRounding<Upwards>(set, "rpi");
  DefineRounding<Downwards>(set, "rmi");

  DefineLanewise<FromHalf>(set, "cvt.f32.f16");
  DefineLanewise<ToHalf>(set, "cvt.rn.f16.f32");
  DefineLanewise<ToPair<ToHalf, 16>>(set, "cvt.rn.f16x2.f32");
  DefineLanewise<ToPair<ToBFloat16, 16>>(set, "cvt.rn.bf16x2.f32");
  DefineLanewise<ToPair<ToFloat8, 8>>(set, "cvt.rn.satfinite.e4m3x2.f32");
  DefineLanewise<ToTf32>(set, "cvt.rn.tf32.f32");
  DefineLanewise<ToTf32TiesAway>(set, "cvt.rna.tf32.f32");

  DefineLanewise<Cast<uint64_t, uint64_t>>(set, "cvta{,.to}.global.u64");
}

}  // namespace ptx
