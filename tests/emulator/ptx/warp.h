// The state that instructions work on: that of a warp, and of its block.
#ifndef TFBS_TESTS_EMULATOR_PTX_WARP_H_
#define TFBS_TESTS_EMULATOR_PTX_WARP_H_

#include <type_traits>
#include <vector>

#include "tests/emulator/ptx/access.h"
#include "tests/emulator/ptx/lane_races.h"
#include "tests/emulator/ptx/lanes.h"
#include "tests/emulator/ptx/machine.h"
#include "tests/emulator/ptx/wgmma_order.h"

namespace ptx {

// Bytes that are aligned for any access, and that start in the first bank.
class Buffer {
 public:
  explicit Buffer(size_t bytes) : lines_(bytes / sizeof(Line) + 1), bytes_(bytes) {}

  char* data() { return lines_[0].bytes; }
  Allocation allocation() const { return {reinterpret_cast<uintptr_t>(lines_.data()), bytes_}; }
  void Poison() { std::memset(lines_.data(), kPoison, bytes_); }

 private:
  struct alignas(128) Line {
    char bytes[128];
  };

  std::vector<Line> lines_;
  size_t bytes_;
};

struct Block {
  const Launch& launch;
  Buffer parameters, shared;
  LaneRaces races = {};  // of the warp that is running
  AsyncProxy proxy = AsyncProxy();
};

// A cp.async that has not been waited for. Each lane counts its own groups.
struct PendingCopy {
  Access target, source;
  Lanes<int> group;
};

struct alignas(64) Row : Lanes<uint32_t> {};

struct Warp {
  Block* block;
  int index;
  Row* rows;
  LaneMask active = 0;  // the lanes that execute the current instruction

  std::vector<PendingCopy> copies = {};
  Lanes<int> copy_groups = {};
  WgmmaRegisters wgmma = WgmmaRegisters();

  // A predicate is a bool, and a narrow integer is in the low bits of its row.
  template <class T>
  T Read(Operand operand, int lane) const {
    const uint32_t low = rows[operand.row][lane];
    if constexpr (std::is_same_v<T, float>) {
      return BitCast<float>(low);
    } else if constexpr (sizeof(T) == 8) {
      return uint64_t{rows[operand.row + 1][lane]} << 32 | low;
    } else {
      return static_cast<T>(low);
    }
  }

  LaneMask ReadPredicate(Operand operand) const {
    return LanesWhere([&](int lane) { return Read<bool>(operand, lane); });
  }

  // Gives each active lane value(lane), which is called for every lane before any is written. An
  // integer is extended to the width of the register, as its type says.
  template <class Value>
  void Write(Operand operand, const Value& value) {
    using T = decltype(value(0));
    Row low, high;
    if constexpr (std::is_same_v<T, float>) {
      for (int lane = 0; lane < kWarp; ++lane) low[lane] = BitCast<uint32_t>(value(lane));
    } else if (operand.is_wide) {
      for (int lane = 0; lane < kWarp; ++lane) {
        const uint64_t bits = value(lane);
        low[lane] = bits, high[lane] = bits >> 32;
      }
      WriteRow(operand.row + 1, high);
    } else {
      for (int lane = 0; lane < kWarp; ++lane) low[lane] = value(lane);
    }
    WriteRow(operand.row, low);
  }

 private:
  void WriteRow(uint32_t row, const Row& values) {
    Row& target = rows[row];
    const LaneMask lanes = active;
    if (lanes == kEveryLane) {
      for (int lane = 0; lane < kWarp; ++lane) target[lane] = values[lane];
      return;
    }
    for (int lane = 0; lane < kWarp; ++lane) {
      const uint32_t taken = -uint32_t{(lanes & kLaneBits[lane]) != 0};
      target[lane] = (values[lane] & taken) | (target[lane] & ~taken);
    }
  }
};

}  // namespace ptx

#endif  // TFBS_TESTS_EMULATOR_PTX_WARP_H_
