// Values and masks with an entry for each lane of a warp.
#ifndef TFBS_TESTS_EMULATOR_PTX_LANES_H_
#define TFBS_TESTS_EMULATOR_PTX_LANES_H_

#include <array>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>

namespace ptx {

inline constexpr int kWarp = 32;
inline constexpr unsigned char kPoison = 0xFF;  // NaN in every float format

template <class T>
using Lanes = std::array<T, kWarp>;

using LaneMask = uint32_t;
inline constexpr LaneMask kEveryLane = 0xFFFFFFFF;

inline bool Has(LaneMask mask, int lane) { return mask >> lane & 1; }
inline int FirstLane(LaneMask mask) { return __builtin_ctz(mask); }

template <class Visit>
void ForEachLane(LaneMask mask, const Visit& visit) {
  for (; mask; mask &= mask - 1) visit(FirstLane(mask));
}

// Loops that read this table can be vectorised, where those that shift by the lane are not.
inline constexpr Lanes<LaneMask> kLaneBits = [] {
  Lanes<LaneMask> bits = {};
  for (int lane = 0; lane < kWarp; ++lane) bits[lane] = LaneMask{1} << lane;
  return bits;
}();

template <class Predicate>
LaneMask LanesWhere(const Predicate& holds) {
  LaneMask mask = 0;
  for (int lane = 0; lane < kWarp; ++lane) mask |= kLaneBits[lane] & -LaneMask{holds(lane)};
  return mask;
}

template <class To, class From>
To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

// What a kernel did wrong. Throwing one ends the launch.
struct Fault : std::runtime_error {
  Fault(int lane, const std::string& what) : std::runtime_error(what), lane(lane) {}
  int lane;
};

}  // namespace ptx

#endif  // TFBS_TESTS_EMULATOR_PTX_LANES_H_
