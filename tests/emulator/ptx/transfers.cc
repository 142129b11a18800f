// Loads, stores and asynchronous copies.
#include <algorithm>

#include "tests/emulator/ptx/instruction_set.h"
#include "tests/emulator/ptx/warp.h"

namespace ptx {
namespace {

constexpr uint32_t kCopyBytes = 16;

// Tells the checks of ordering about an access.
void Note(Warp& warp, const Instruction& instruction, const Access& access) {
  Block& block = *warp.block;
  if (access.space == Space::kParameter) return;
  // Races between lanes do not depend on the order of warps, so one of the two is enough.
  if (block.launch.reverse) block.races.Note(instruction, access);
  if (block.launch.kernel->uses_wgmma && access.space == Space::kShared &&
      access.direction == Direction::kStore) {
    ForEachLane(access.lanes, [&](int lane) {
      block.proxy.Store(warp.index, access.At(lane) - block.shared.data());
    });
  }
}

template <Space kSpace, class T, int kCount>
void Load(Warp& warp, const Instruction& instruction) {
  const Access access = Locate(warp, instruction, instruction.operands[kCount], kSpace,
                               Direction::kLoad, sizeof(T) * kCount, warp.active);
  Note(warp, instruction, access);
  T values[kWarp][kCount] = {};
  ForEachLane(access.lanes,
              [&](int lane) { std::memcpy(values[lane], access.At(lane), sizeof(values[lane])); });
  for (int i = 0; i < kCount; ++i) {
    warp.Write(instruction.operands[i], [&](int lane) { return values[lane][i]; });
  }
}

template <Space kSpace, class T, int kCount>
void Store(Warp& warp, const Instruction& instruction) {
  const Access access = Locate(warp, instruction, instruction.operands[0], kSpace,
                               Direction::kStore, sizeof(T) * kCount, warp.active);
  Note(warp, instruction, access);
  ForEachLane(access.lanes, [&](int lane) {
    T values[kCount];
    for (int i = 0; i < kCount; ++i) values[i] = warp.Read<T>(instruction.operands[1 + i], lane);
    std::memcpy(access.At(lane), values, sizeof(values));
  });
}

// The target holds poison until the wait, so a kernel that reads it too early gets NaN. A fourth
// operand of zero asks for zeros, and then the source is not read.
void StartCopy(Warp& warp, const Instruction& instruction) {
  const std::vector<Operand>& operands = instruction.operands;
  LaneMask reading = 0;
  ForEachLane(warp.active, [&](int lane) {
    const uint32_t bytes = warp.Read<uint32_t>(operands[2], lane);
    const uint32_t source_bytes = warp.Read<uint32_t>(operands.back(), lane);
    if (bytes != kCopyBytes || (source_bytes != 0 && source_bytes != kCopyBytes)) {
      throw Fault(lane, "the interpreter copies only 16 bytes or none");
    }
    if (source_bytes) reading |= kLaneBits[lane];
  });
  const Access target = Locate(warp, instruction, operands[0], Space::kShared, Direction::kStore,
                               kCopyBytes, warp.active);
  const Access source =
      Locate(warp, instruction, operands[1], Space::kGlobal, Direction::kLoad, kCopyBytes, reading);
  Note(warp, instruction, target);
  ForEachLane(target.lanes, [&](int lane) { std::memset(target.At(lane), kPoison, kCopyBytes); });
  warp.copies.push_back({target, source, warp.copy_groups});
}

void CommitCopies(Warp& warp, const Instruction&) {
  ForEachLane(warp.active, [&](int lane) { ++warp.copy_groups[lane]; });
}

void WaitForCopies(Warp& warp, const Instruction& instruction) {
  static constexpr char kZeros[kCopyBytes] = {};
  const int pending = warp.Read<int>(instruction.operands[0], 0);
  for (PendingCopy& copy : warp.copies) {
    const auto is_due = [&](int lane) {
      return copy.group[lane] < warp.copy_groups[lane] - pending;
    };
    const LaneMask due = copy.target.lanes & warp.active & LanesWhere(is_due);
    if (!due) continue;
    Access landing = copy.target;
    landing.lanes = due;
    Note(warp, instruction, landing);
    ForEachLane(due, [&](int lane) {
      const char* source = Has(copy.source.lanes, lane) ? copy.source.At(lane) : kZeros;
      std::memcpy(landing.At(lane), source, kCopyBytes);
    });
    copy.target.lanes &= ~due;
  }
  const auto is_done = [](const PendingCopy& copy) { return copy.target.lanes == 0; };
  warp.copies.erase(std::remove_if(warp.copies.begin(), warp.copies.end(), is_done),
                    warp.copies.end());
}

template <class T, int kCount>
void DefineVector(InstructionSet& set, const std::string& suffix) {
  constexpr size_t kOperands = kCount + 1;
  using Bits = std::make_unsigned_t<T>;
  set.Define("ld.param" + suffix, kOperands, {Load<Space::kParameter, T, kCount>});
  set.Define("ld.global{,.nc}" + suffix, kOperands, {Load<Space::kGlobal, T, kCount>});
  set.Define("ld.shared" + suffix, kOperands, {Load<Space::kShared, T, kCount>});
  set.Define("st.global" + suffix, kOperands, {Store<Space::kGlobal, Bits, kCount>});
  set.Define("st.shared" + suffix, kOperands, {Store<Space::kShared, Bits, kCount>});
}

template <class T>
void DefineType(InstructionSet& set, const std::string& type) {
  DefineVector<T, 1>(set, "." + type);
  if constexpr (std::is_unsigned_v<T>) {
    DefineVector<T, 2>(set, ".v2." + type);
    if constexpr (sizeof(T) < 8) DefineVector<T, 4>(set, ".v4." + type);
  }
}

}  // namespace

void DefineTransfers(InstructionSet& set) {
  DefineType<uint8_t>(set, "{b,u}8");
  DefineType<uint16_t>(set, "{b,u}16");
  DefineType<uint32_t>(set, "{b,u,f}32");
  DefineType<uint64_t>(set, "{b,u,s}64");
  DefineType<int8_t>(set, "s8");
  DefineType<int16_t>(set, "s16");
  DefineType<int32_t>(set, "s32");

  for (const size_t operands : {3, 4}) {
    set.Define("cp.async.{ca,cg}.shared.global", operands, {StartCopy});
  }
  set.Define("cp.async.commit_group", 0, {CommitCopies});
  set.Define("cp.async.wait_group", 1, {WaitForCopies});
  set.Define("prefetch.global.L2", 1, {});  // a hint, which never faults
}

}  // namespace ptx
