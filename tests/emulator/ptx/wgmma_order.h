// The interpreter finishes a wgmma at once. On a GPU it runs beside the warp, so a kernel must
// fence its operands first and wait for it afterwards. These classes make it a fault not to.
#ifndef TFBS_TESTS_EMULATOR_PTX_WGMMA_ORDER_H_
#define TFBS_TESTS_EMULATOR_PTX_WGMMA_ORDER_H_

#include <algorithm>
#include <vector>

#include "tests/emulator/ptx/lanes.h"
#include "tests/emulator/ptx/program.h"

namespace ptx {

// For the registers of one warp.
class WgmmaRegisters {
 public:
  explicit WgmmaRegisters(size_t rows = 0) : rows_(rows) {}

  void Fence() { ++fences_; }
  void Commit() { ++committed_; }
  void Wait(int pending) { finished_ = std::max(finished_, committed_ - pending); }

  void UseInOrdinaryInstruction(Operand operand) {
    State& state = rows_[operand.row];
    if (state.group >= finished_) throw Fault(0, "a register of a wgmma is used before its wait");
    state.fences_at_last_use = fences_;
  }

  void UseInWgmma(Operand operand) {
    State& state = rows_[operand.row];
    if (state.fences_at_last_use == fences_) throw Fault(0, "a wgmma.fence is missing");
    state.group = committed_;
  }

 private:
  struct State {
    int fences_at_last_use = 0;  // so the first wgmma needs a fence too
    int group = -1;              // of the last wgmma that used it
  };

  std::vector<State> rows_;
  int fences_ = 0, committed_ = 0, finished_ = 0;
};

// For the shared memory of a block, which wgmma reads through the async proxy. After an ordinary
// store, either the warp that wrote or the one that reads must execute fence.proxy.async.
class AsyncProxy {
 public:
  explicit AsyncProxy(size_t shared_bytes = 0) : stores_((shared_bytes + 15) / 16) {}

  void Store(int warp, size_t offset) { stores_[offset / 16] = {warp, now_}; }
  void Fence(int warp) { last_fence_[warp] = ++now_; }

  void Read(int warp, size_t offset) const {
    const LastStore& store = stores_[offset / 16];
    if (store.time >= std::max(last_fence_[store.warp], last_fence_[warp])) {
      throw Fault(0, "a fence.proxy.async is missing");
    }
  }

 private:
  struct LastStore {
    int warp = 0, time = -1;
  };

  std::vector<LastStore> stores_;             // for each 16 bytes
  int last_fence_[kMaxThreads / kWarp] = {};  // for each warp
  int now_ = 0;
};

}  // namespace ptx

#endif  // TFBS_TESTS_EMULATOR_PTX_WGMMA_ORDER_H_
