// Sums along columns in two passes: float32 partial rows, and then their sum.
#ifndef TFBS_CUDA_LAUNCH_COLUMNS_H_
#define TFBS_CUDA_LAUNCH_COLUMNS_H_

#include <array>

#include "core/workspace.h"
#include "cuda/kernels/columns.h"
#include "cuda/launch/queue.h"

namespace tfbs::cuda {

// The smallest power of two that is no less than n, but at most `most`.
inline int PowerOfTwo(int64_t n, int most) {
  int power = 1;
  while (power < n && power < most) power *= 2;
  return power;
}

// Up to three sums over the same rows; those whose output is absent are left out.
class ColumnSums {
 public:
  ColumnSums(std::array<Output, 3> outputs, int64_t most_parts, int64_t width,
             Workspace& workspace);

  float* partials(int k) const { return partials_[k]; }

  // Sums the first `parts` partial rows; no parts give zeros. `dtype` is the data's.
  Status Finish(int64_t parts, DType dtype, const Queue& queue) const;

 private:
  std::array<Output, 3> outputs_;
  std::array<float*, 3> partials_{};
  int64_t width_;
};

// The parts that a ColumnGrid over [outer, width, inner] has.
int64_t ColumnParts(int64_t outer, int64_t width, int64_t inner);

// For threads that take `vector` features each.
ColumnGrid MakeColumnGrid(int64_t outer, int64_t width, int64_t inner, int vector,
                          const ColumnSums& sums);

}  // namespace tfbs::cuda

#endif  // TFBS_CUDA_LAUNCH_COLUMNS_H_
