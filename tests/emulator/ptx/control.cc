// Branches and barriers, which the machine carries out, and exchanges between the lanes of a warp.
#include "tests/emulator/ptx/instruction_set.h"
#include "tests/emulator/ptx/warp.h"

namespace ptx {
namespace {

void Trap(Warp& warp, const Instruction&) { throw Fault(FirstLane(warp.active), "a trap"); }

void RequireFirstBarrier(Warp& warp, const Instruction& instruction) {
  const int lane = FirstLane(warp.active);
  if (warp.Read<uint32_t>(instruction.operands[0], lane) != 0) {
    throw Fault(lane, "the interpreter has only barrier 0");
  }
}

enum class ShuffleMode { kButterfly, kIndex };

// The operands are the result, optionally whether the source was in range, the value, the lane or
// the bits to flip, the bounds of a segment, and the member mask.
template <ShuffleMode kMode>
void Shuffle(Warp& warp, const Instruction& instruction) {
  const Operand* const inputs = &instruction.operands.back() - 3;
  Lanes<uint32_t> values, in_range;
  for (uint32_t lane = 0; lane < kWarp; ++lane) {
    const uint32_t choice = warp.Read<uint32_t>(inputs[1], lane) % kWarp;
    const uint32_t bounds = warp.Read<uint32_t>(inputs[2], lane), segment = (bounds >> 8) % kWarp;
    const uint32_t first = lane & segment, last = first | (bounds % kWarp & ~segment);
    const uint32_t wanted =
        kMode == ShuffleMode::kButterfly ? lane ^ choice : first | (choice & ~segment);
    in_range[lane] = wanted <= last;
    const int source = in_range[lane] ? wanted : lane;
    const LaneMask members = warp.active & warp.Read<LaneMask>(inputs[3], lane);
    values[lane] = Has(members, source) ? warp.Read<uint32_t>(inputs[0], source) : 0xFFFFFFFF;
  }
  warp.Write(instruction.operands[0], [&](int lane) { return values[lane]; });
  if (instruction.operands.size() == 6) {
    warp.Write(instruction.operands[1], [&](int lane) { return in_range[lane]; });
  }
}

void Ballot(Warp& warp, const Instruction& instruction) {
  const LaneMask votes = warp.active & warp.ReadPredicate(instruction.operands[1]);
  warp.Write(instruction.operands[0],
             [&](int lane) { return votes & warp.Read<LaneMask>(instruction.operands[2], lane); });
}

}  // namespace

void DefineControl(InstructionSet& set) {
  set.Define("bra{,.uni}", 0, {nullptr, Partners::kNone, Flow::kBranch});
  set.Define("{ret,exit}", 0, {nullptr, Partners::kNone, Flow::kExit});
  set.Define("trap", 0, {Trap});
  set.Define("bar.sync", 1, {RequireFirstBarrier, Partners::kLiveLanes, Flow::kBarrier});
  set.Define("bar.warp.sync", 1, {nullptr, Partners::kMemberMask});
  set.Define("vote.sync.ballot.b32", 3, {Ballot, Partners::kMemberMask});
  for (const size_t operands : {5, 6}) {
    set.Define("shfl.sync.bfly.b32", operands,
               {Shuffle<ShuffleMode::kButterfly>, Partners::kMemberMask});
    set.Define("shfl.sync.idx.b32", operands,
               {Shuffle<ShuffleMode::kIndex>, Partners::kMemberMask});
  }
}

}  // namespace ptx
