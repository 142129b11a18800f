// Cuts a product that reads x in place into tasks, for float32 weights and for int8 ones.
#ifndef TFBS_CPU_LAUNCH_DIRECT_TASKS_H_
#define TFBS_CPU_LAUNCH_DIRECT_TASKS_H_

#include "cpu/launch/context.h"

namespace tfbs::cpu {

// Two slices of this many bytes of weights fit a common L2 cache, beside the rows.
inline constexpr int64_t kSliceBytes = 128 << 10;

// What a kernel asks of the slices of its panels.
struct Slicing {
  int64_t unit;   // a slice has a multiple of this many panels
  int64_t most;   // panels, before they are rounded up to that
  bool is_cheap;  // whether there may be more slices than that needs, to give the workers tasks
};

inline DirectTasks CutDirectProduct(int64_t rows, int64_t panels, Slicing slicing, int workers) {
  constexpr int kRows = DirectProductJob::kMostRows;
  const int64_t tasks = workers == 1 ? 1 : kTasksPerWorker * workers;
  // A slice is read from further away once for each task, so a task needs this many rows.
  const int64_t fewest_rows = slicing.most < panels ? 16 * kRows : 4 * kRows;
  const int64_t most_parts = std::max<int64_t>(rows / fewest_rows, 1);
  const int64_t slices =
      std::max(CeilDiv(panels, slicing.most), slicing.is_cheap ? CeilDiv(tasks, most_parts) : 1);
  const int64_t slice_panels = RoundUp(CeilDiv(panels, slices), slicing.unit);
  const int64_t columns = CeilDiv(panels, slice_panels);
  int64_t parts = std::min(most_parts, CeilDiv(tasks, columns));
  // Each slice reads a task's rows again, so they should stay in a cache.
  constexpr int64_t kMostTaskRows = 384;
  if (columns > 1 && rows > kMostTaskRows) {
    parts = std::max(parts, RoundUp(CeilDiv(rows, kMostTaskRows), workers));
  }
  // A few tasks, as on a small image, must come out even among the workers.
  const bool comes_out_even = parts * columns % workers == 0 && panels % slice_panels == 0;
  const bool is_uneven = parts * columns < tasks && !comes_out_even;
  if (is_uneven) parts = std::max(parts, std::min(RoundUp(parts, workers), rows / (2 * kRows)));
  return {rows, panels, RoundUp(CeilDiv(rows, parts), is_uneven ? 1 : kRows), slice_panels};
}

}  // namespace tfbs::cpu

#endif  // TFBS_CPU_LAUNCH_DIRECT_TASKS_H_
