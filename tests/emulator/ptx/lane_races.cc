#include "tests/emulator/ptx/lane_races.h"

#include <string>

namespace ptx {
namespace {

// The stores to 16 aligned bytes. No access spans two of these.
struct Granule {
  uintptr_t index;
  uint64_t round;    // the rest is stale unless this is the current one
  uint16_t written;  // a bit for each byte
  uint8_t writers[16];
};

// Direct-mapped, for speed. When two granules collide a race may be missed, but none is invented.
constexpr size_t kGranules = 16381;
Granule granules[kGranules];
uint64_t current_round = 0;

void RequireNoOtherWriter(const Granule& granule, const Access& access, int lane, int line) {
  const uint32_t first = access.addresses[lane] % 16;
  if ((granule.written >> first & ((1 << access.bytes) - 1)) == 0) return;
  for (uint32_t byte = first; byte < first + access.bytes; ++byte) {
    if ((granule.written >> byte & 1) && granule.writers[byte] != lane) {
      throw Fault(lane, "the access on line " + std::to_string(line) +
                            " races with a store by lane " + std::to_string(granule.writers[byte]));
    }
  }
}

}  // namespace

void LaneRaces::Compare() const {
  ++current_round;
  for (const Noted& store : stores_) {
    const Access& access = store.access;
    ForEachLane(access.lanes, [&](int lane) {
      const uintptr_t index = access.addresses[lane] / 16, first = access.addresses[lane] % 16;
      Granule& granule = granules[index % kGranules];
      if (granule.index != index || granule.round != current_round) {
        granule = {index, current_round, 0, {}};
      }
      RequireNoOtherWriter(granule, access, lane, store.line);
      granule.written |= ((1 << access.bytes) - 1) << first;
      std::memset(granule.writers + first, lane, access.bytes);
    });
  }
  for (const Noted& load : loads_) {
    ForEachLane(load.access.lanes, [&](int lane) {
      const uintptr_t index = load.access.addresses[lane] / 16;
      const Granule& granule = granules[index % kGranules];
      if (granule.index == index && granule.round == current_round) {
        RequireNoOtherWriter(granule, load.access, lane, load.line);
      }
    });
  }
}

}  // namespace ptx
