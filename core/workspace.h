// Kernels never allocate. An op's temporary arrays all lie in one buffer that its caller provides.
#ifndef TFBS_CORE_WORKSPACE_H_
#define TFBS_CORE_WORKSPACE_H_

#include "core/types.h"

namespace tfbs {

// Hands out the parts of an op's workspace. With a null base it only counts, so one function both
// sizes a workspace and lays it out.
class Workspace {
 public:
  static constexpr int64_t kAlignment = 64;

  explicit Workspace(void* base = nullptr) : base_(reinterpret_cast<uintptr_t>(base)) {}

  template <class T>
  T* Take(int64_t count) {
    const int64_t offset = used_;
    used_ += RoundUp(count * static_cast<int64_t>(sizeof(T)), kAlignment);
    return base_ ? reinterpret_cast<T*>(RoundUp(base_, kAlignment) + offset) : nullptr;
  }

  // Makes room for what `other`, a copy of this workspace, has taken instead.
  void Cover(const Workspace& other) { used_ = used_ < other.used_ ? other.used_ : used_; }

  // Includes room to align the base, of which XLA promises little.
  int64_t bytes() const { return used_ ? used_ + kAlignment : 0; }

 private:
  uintptr_t base_;
  int64_t used_ = 0;
};

}  // namespace tfbs

#endif  // TFBS_CORE_WORKSPACE_H_
