#include "tests/emulator/ptx/machine.h"

#include <algorithm>
#include <climits>

#include "tests/emulator/ptx/warp.h"

namespace ptx {
namespace {

// Lanes of a warp that are at the same instruction.
struct Path {
  int pc;
  LaneMask lanes;
  bool waits = false;  // for other lanes to come there too
};

// Steers the lanes of a warp. When they diverge, those that are furthest back in the code run
// first, and so catch up with the others where their paths join.
class Sequencer {
 public:
  Sequencer(Warp start, LaneMask lanes)
      : warp(std::move(start)), code_(warp.block->launch.kernel->code.data()), live_(lanes) {
    paths_.push_back({0, lanes});
  }

  // Runs to the next barrier, and returns false if the warp has finished instead.
  bool RunToBarrier() {
    at_barrier_ = false;
    while (!paths_.empty() && !at_barrier_) {
      const auto next = std::find_if(paths_.begin(), paths_.end(), [](Path p) { return !p.waits; });
      if (next == paths_.end()) {
        pc_ = paths_[0].pc;
        throw Fault(FirstLane(paths_[0].lanes), "deadlock: the lanes of a warp have diverged");
      }
      const Path path = *next;
      const auto following = paths_.erase(next);
      RunPath(path, following == paths_.end() ? INT_MAX : following->pc);
    }
    warp.block->races.Check();
    return at_barrier_;
  }

  const Instruction& current() const { return code_[pc_]; }

  Warp warp;

 private:
  // Keeps the paths in the order of the code, and joins those that meet.
  void Add(Path path) {
    if (!path.lanes) return;
    const auto place =
        std::find_if(paths_.begin(), paths_.end(), [&](Path other) { return other.pc >= path.pc; });
    if (place != paths_.end() && place->pc == path.pc) {
      *place = {path.pc, place->lanes | path.lanes};
    } else {
      paths_.insert(place, path);
    }
  }

  LaneMask PartnersOf(const Instruction& instruction) const {
    if (instruction.partners == Partners::kWholeWarp) return kEveryLane;
    if (instruction.partners == Partners::kLiveLanes) return live_;
    LaneMask named = 0;
    ForEachLane(warp.active, [&](int lane) {
      const LaneMask members = warp.Read<LaneMask>(instruction.operands.back(), lane);
      if (!Has(members, lane)) throw Fault(lane, "a lane is not in its own mask");
      named |= members;
    });
    return named & live_;
  }

  // Executes instructions until the lanes branch, wait or exit, or reach the next path at `end`.
  void RunPath(Path path, int end) {
    for (pc_ = path.pc; pc_ < end; ++pc_) {
      const Instruction& instruction = code_[pc_];
      warp.active = path.lanes;
      if (instruction.guard) {
        const LaneMask holds = warp.ReadPredicate(*instruction.guard);
        warp.active &= instruction.guard_is_negated ? ~holds : holds;
        if (!warp.active) continue;
      }
      if (instruction.partners != Partners::kNone) {
        if (PartnersOf(instruction) & ~warp.active) return Add({pc_, path.lanes, true});
        warp.block->races.Check();
      }
      if (instruction.touches_wgmma_registers) {
        for (Operand operand : instruction.operands) warp.wgmma.UseInOrdinaryInstruction(operand);
      }
      if (instruction.execute) instruction.execute(warp, instruction);
      if (instruction.flow != Flow::kNext) return Leave(instruction, path.lanes);
    }
    Add({pc_, path.lanes});
  }

  void Leave(const Instruction& instruction, LaneMask lanes) {
    Add({pc_ + 1, lanes & ~warp.active});
    if (instruction.flow == Flow::kBranch) {
      Add({instruction.target, warp.active});
    } else if (instruction.flow == Flow::kBarrier) {
      Add({pc_ + 1, warp.active});
      at_barrier_ = true;
    } else {
      live_ &= ~warp.active;
      for (Path& path : paths_) path.waits = false;  // nobody waits for a lane that has exited
    }
  }

  const Instruction* code_;
  std::vector<Path> paths_;
  LaneMask live_;
  int pc_ = 0;
  bool at_barrier_ = false;
};

unsigned InOrder(const Launch& launch, unsigned i, unsigned count) {
  return launch.reverse ? count - 1 - i : i;
}

Sequencer StartWarp(Block& block, unsigned block_index, int index) {
  const Launch& launch = block.launch;
  const Kernel& kernel = *launch.kernel;
  static auto* const register_files = new std::vector<Row>[kMaxThreads / kWarp];  // kept, for speed
  std::vector<Row>& rows = register_files[index];
  if (rows.size() < kernel.rows) rows.resize(kernel.rows);
  std::memset(rows.data(), kPoison, sizeof(Row) * kernel.rows);

  Warp warp = {&block, index, rows.data(), kEveryLane};
  warp.Write({kThreadIndex}, [&](int lane) { return kWarp * index + lane; });
  rows[kBlockIndex].fill(block_index);
  rows[kBlockSize].fill(launch.threads);
  rows[kGridSize].fill(launch.blocks);
  for (const auto& [operand, bits] : kernel.constants) {
    rows[operand.row].fill(bits);
    rows[operand.row + 1].fill(bits >> 32);
  }
  if (kernel.uses_wgmma) warp.wgmma = WgmmaRegisters(kernel.rows);
  const int lanes = std::min<int>(kWarp, launch.threads - kWarp * index);
  return Sequencer(std::move(warp), kEveryLane >> (kWarp - lanes));
}

std::string RunBlock(Block& block, unsigned block_index) {
  const Launch& launch = block.launch;
  block.shared.Poison();
  if (launch.kernel->uses_wgmma) block.proxy = AsyncProxy(launch.shared_bytes);
  const unsigned count = (launch.threads + kWarp - 1) / kWarp;
  std::vector<Sequencer> warps;
  for (unsigned i = 0; i < count; ++i) {
    warps.push_back(StartWarp(block, block_index, InOrder(launch, i, count)));
  }
  for (bool any_at_barrier = true; std::exchange(any_at_barrier, false);) {
    for (Sequencer& sequencer : warps) {
      try {
        any_at_barrier |= sequencer.RunToBarrier();
      } catch (const Fault& fault) {
        using std::to_string;
        const Instruction& instruction = sequencer.current();
        return std::string(fault.what()) + ", at " + std::string(instruction.opcode) + " on line " +
               to_string(instruction.line) + ", in thread " +
               to_string(kWarp * sequencer.warp.index + fault.lane) + " of block " +
               to_string(block_index) + " of " + launch.kernel->name + "<<<" +
               to_string(launch.blocks) + ", " + to_string(launch.threads) + ", " +
               to_string(launch.shared_bytes) + ">>>";
      }
    }
  }
  return "";
}

}  // namespace

std::string Run(const Launch& launch) {
  const Kernel& kernel = *launch.kernel;
  Block block = {launch, Buffer(kernel.parameter_bytes), Buffer(launch.shared_bytes)};
  for (size_t i = 0; i < kernel.parameters.size(); ++i) {
    const Kernel::Parameter& parameter = kernel.parameters[i];
    std::memcpy(block.parameters.data() + parameter.offset, launch.arguments[i], parameter.bytes);
  }
  for (unsigned i = 0; i < launch.blocks; ++i) {
    const std::string fault = RunBlock(block, InOrder(launch, i, launch.blocks));
    if (!fault.empty()) return fault;
  }
  return "";
}

}  // namespace ptx
