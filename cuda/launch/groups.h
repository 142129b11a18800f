#ifndef TFBS_CUDA_LAUNCH_GROUPS_H_
#define TFBS_CUDA_LAUNCH_GROUPS_H_

#include "core/weights.h"
#include "core/workspace.h"
#include "cuda/kernels/product.h"
#include "cuda/launch/queue.h"

namespace tfbs::cuda {

// The index of a product's groups of rows, which is built on the device so that nothing waits.
class GroupTable {
 public:
  GroupTable(const RowGroups& groups, int64_t rows, Workspace& workspace)
      : groups_(groups), rows_(rows) {
    if (!groups.sizes) return;
    index_.count = groups.count;
    index_.rows = workspace.Take<int64_t>(groups.count + 1);
    index_.tiles = workspace.Take<int64_t>(groups.count + 1);
  }

  int64_t count() const { return groups_.count; }
  explicit operator bool() const { return static_cast<bool>(groups_.sizes); }

  // Enough for any sizes.
  int64_t MostTiles(int height) const {
    return groups_.sizes ? rows_ / height + groups_.count : CeilDiv(rows_, height);
  }

  Status Build(int height, const Queue& queue, GroupIndex& index) const {
    index = index_;
    if (!groups_.sizes) return {};
    TFBS_RETURN_IF_ERROR(CheckRange("the number of grouped rows on a GPU", rows_, 0, 1 << 30));
    return queue.Launch({"index_groups", 1, 32},
                        IndexGroupsParameters{groups_.sizes, rows_, height, index_});
  }

 private:
  RowGroups groups_;
  int64_t rows_;
  GroupIndex index_{};
};

}  // namespace tfbs::cuda

#endif  // TFBS_CUDA_LAUNCH_GROUPS_H_
