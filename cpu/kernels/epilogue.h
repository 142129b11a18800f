// Turns the sums of a product into rows of its result.
#ifndef TFBS_CPU_KERNELS_EPILOGUE_H_
#define TFBS_CPU_KERNELS_EPILOGUE_H_

#include "cpu/kernels/matmul_jobs.h"

namespace tfbs::cpu::TFBS_ISA {

// y = activation(sums + bias), on a rectangle of a row-major result with the bias along its rows.
struct Epilogue {
  Activation activation;
  Input bias;  // optional
  Output y;
  Output preactivation;  // optional
  int64_t stride;
  int64_t first_row, rows;
  int64_t first_column, columns;  // at most MatmulJob::kMaxSpan
};

// From sums[row * step + column], which may be read up to a whole vector.
void FinishRows(const Epilogue& epilogue, const float* sums, int64_t step);

// From sums[column * step + row], as the tile routine leaves them.
void FinishColumns(const Epilogue& epilogue, const float* sums, int64_t step);

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_EPILOGUE_H_
