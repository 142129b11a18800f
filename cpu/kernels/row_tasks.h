// How the product on blocks and the product by panels are cut into tasks.
#ifndef TFBS_CPU_KERNELS_ROW_TASKS_H_
#define TFBS_CPU_KERNELS_ROW_TASKS_H_

#include "core/types.h"

namespace tfbs::cpu {

// A row block is some rows of x, which a worker packs once. Each worker starts on a share of
// neighbouring row blocks, so it mostly reads the rows that it wrote in the op before.
//
// A task is one row block with all its outputs. Only the last block of a share is cut into `parts`
// runs of columns, which a worker that ends early can take over. A column is as many outputs as the
// kernel finishes together.
struct RowTasks {
  struct Task {
    int64_t block;
    int64_t begin, end;  // columns
  };

  int64_t blocks, columns, shares, parts;

  // The most blocks that a share has before its last.
  TFBS_INLINE int64_t whole() const { return CeilDiv(blocks, shares) - 1; }
  TFBS_INLINE int64_t size() const { return shares * (whole() + parts); }

  TFBS_INLINE Task operator[](int64_t task) const {
    const int64_t share = task / (whole() + parts), part = task % (whole() + parts) - whole();
    const int64_t first = blocks * share / shares, last = blocks * (share + 1) / shares - 1;
    if (part >= 0) return {last, columns * part / parts, columns * (part + 1) / parts};
    // A share with one block fewer starts with an empty task.
    return last + part < first ? Task{first, 0, 0} : Task{last + part, 0, columns};
  }
};

}  // namespace tfbs::cpu

#endif  // TFBS_CPU_KERNELS_ROW_TASKS_H_
