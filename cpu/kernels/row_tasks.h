// How the product on blocks and the product by panels are cut into tasks.
#ifndef TFBS_CPU_KERNELS_ROW_TASKS_H_
#define TFBS_CPU_KERNELS_ROW_TASKS_H_

#include "core/types.h"

namespace tfbs::cpu {

// A row block is some rows of x, which a worker packs once. The first `whole` tasks take a row
// block each, with all the outputs. The other blocks are cut into `parts` runs of columns, which
// evens out the end of the call. A column is as many outputs as the kernel finishes together.
struct RowTasks {
  struct Task {
    int64_t block;
    int64_t begin, end;  // columns
  };

  int64_t blocks, columns, whole, parts;

  TFBS_INLINE int64_t size() const { return whole + (blocks - whole) * parts; }

  TFBS_INLINE Task operator[](int64_t task) const {
    if (task < whole) return {task, 0, columns};
    const int64_t part = (task - whole) % parts;
    return {whole + (task - whole) / parts, columns * part / parts, columns * (part + 1) / parts};
  }
};

}  // namespace tfbs::cpu

#endif  // TFBS_CPU_KERNELS_ROW_TASKS_H_
