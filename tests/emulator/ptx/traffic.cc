#include "tests/emulator/ptx/traffic.h"

#include <algorithm>

namespace ptx {
namespace {

constexpr uint32_t kSectorBytes = 32, kBanks = 32, kBankBytes = 4;

// The distinct values of address / unit, among some of an access's lanes.
std::vector<uintptr_t> DistinctUnits(const Access& access, LaneMask lanes, uint32_t unit) {
  std::vector<uintptr_t> units;
  units.reserve(kWarp);
  ForEachLane(lanes, [&](int lane) { units.push_back(access.addresses[lane] / unit); });
  std::sort(units.begin(), units.end());
  units.erase(std::unique(units.begin(), units.end()), units.end());
  return units;
}

// A bank serves one word in each pass, to any number of lanes. A wide access is aligned, so its
// first word conflicts exactly when its others do.
int Passes(const Access& access, LaneMask lanes) {
  int words_in_bank[kBanks] = {}, passes = 0;
  for (const uintptr_t word : DistinctUnits(access, lanes, kBankBytes)) {
    passes = std::max(passes, ++words_in_bank[word % kBanks]);
  }
  return passes;
}

}  // namespace

void Traffic::Count(const Kernel& kernel, const Instruction& instruction, const Access& access) {
  if (access.space == Space::kGlobal) {
    const char* const kind = access.direction == Direction::kLoad ? "load" : "store";
    Totals& totals = totals_[{&kernel, &instruction, kind}];
    totals.needed += access.bytes * DistinctUnits(access, access.lanes, access.bytes).size();
    totals.used += kSectorBytes * DistinctUnits(access, access.lanes, kSectorBytes).size();
    return;
  }
  // Accesses of 8 bytes are served by half warps, and those of 16 by quarters.
  Totals& totals = totals_[{&kernel, &instruction, "shared"}];
  const int group = kBanks * kBankBytes / std::max(access.bytes, kBankBytes);
  for (int first = 0; first < kWarp; first += group) {
    const LaneMask lanes = access.lanes & kEveryLane >> (kWarp - group) << first;
    totals.needed += lanes != 0;
    totals.used += Passes(access, lanes);
  }
}

std::string Traffic::Report() const {
  std::string report;
  for (const auto& [key, totals] : totals_) {
    const auto& [kernel, instruction, kind] = key;
    report += kernel->name + " " + std::to_string(instruction->line) + " " +
              std::string(instruction->opcode) + " " + std::string(kind) + " " +
              std::to_string(totals.needed) + " " + std::to_string(totals.used) + "\n";
  }
  return report;
}

}  // namespace ptx
