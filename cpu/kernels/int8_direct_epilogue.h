// The epilogue of int8_direct.h and int8_lines.h, which goes from the registers to the result.
#ifndef TFBS_CPU_KERNELS_INT8_DIRECT_EPILOGUE_H_
#define TFBS_CPU_KERNELS_INT8_DIRECT_EPILOGUE_H_

#include "cpu/kernels/panel_epilogue.h"

namespace tfbs::cpu::TFBS_ISA {

class DirectInt8Epilogue {
 public:
  explicit DirectInt8Epilogue(const PanelJob& job) : job_(job), clamp_(job.args.activation) {}

  // Takes a microkernel's totals, which lack the weights' scales and the headroom. Each panel has
  // `lanes` outputs.
  template <int kRows, int kPanels, class Count>
  TFBS_INLINE void Finish(Vec (&totals)[kRows][kPanels], int64_t first_row, int64_t panel,
                          Count lanes) const {
    if (TFBS_MOSTLY(job_.args.y.dtype == DType::kFloat32)) {
      return FinishInFloat32(totals, first_row, panel * kTileSide, lanes);
    }
#pragma GCC unroll 2
    for (int v = 0; v < kPanels; ++v) {
      Vec sums[kRows];
#pragma GCC unroll 7
      for (int row = 0; row < kRows; ++row) sums[row] = totals[row][v];
      FinishIn16Bits(sums, first_row, kRows, panel + v);
    }
  }

  // Applies what is left of the activation, once these rows have all of the task's panels.
  TFBS_INLINE void FinishRows(int64_t first_row, int rows, const DirectTasks::Task& task) const {
    if (job_.args.y.dtype != DType::kFloat32) return;
    const int64_t outputs = job_.outputs, column = task.first_panel * kTileSide;
    ActivateAfterClamp(clamp_, job_.slopes, column,
                       job_.args.y.as<float>() + first_row * outputs + column,
                       Min(task.end_panel * kTileSide, outputs) - column, rows, outputs);
  }

 private:
  // Writes float32 results, with as much of the activation as a clamp can do.
  template <int kRows, int kPanels, class Count>
  TFBS_INLINE void FinishInFloat32(Vec (&totals)[kRows][kPanels], int64_t first_row, int64_t column,
                                   Count lanes) const {
    const MatmulArgs& args = job_.args;
    const int64_t stride = job_.outputs, start = first_row * stride + column;
#pragma GCC unroll 2
    for (int v = 0; v < kPanels; ++v) {
      const int64_t at = column + v * kLanes;
      const Vec scale = Load(args.weights.scales.as<const float>() + at, lanes) * kRecordHeadroom;
      const Vec bias = args.bias ? Load(args.bias.as<const float>() + at, lanes) : Vec{};
#pragma GCC unroll 7
      for (int row = 0; row < kRows; ++row) totals[row][v] = Fma(totals[row][v], scale, bias);
    }
    if (job_.residual) {
      const float* residual = job_.residual.as<const float>() + start;
#pragma GCC unroll 7
      for (int row = 0; row < kRows; ++row, residual += stride) {
        asm("" : "+r"(residual));  // or each row's offset would be worked out ahead, and spilled
#pragma GCC unroll 2
        for (int v = 0; v < kPanels; ++v) totals[row][v] += Load(residual + v * kLanes, lanes);
      }
    }
    const Vec least = Splat(clamp_.least), most = Splat(clamp_.most);
    float* y = args.y.as<float>() + start;
#pragma GCC unroll 7
    for (int row = 0; row < kRows; ++row, y += stride) {
      asm("" : "+r"(y));
#pragma GCC unroll 2
      for (int v = 0; v < kPanels; ++v) {
        Store(y + v * kLanes, Clamp(totals[row][v], least, most), lanes);
      }
    }
  }

  __attribute__((noinline)) void FinishIn16Bits(Vec* sums, int64_t first_row, int rows,
                                                int64_t panel) const {
    float row_scales[DirectInt8Job::kMostLineRows];
    for (float& scale : row_scales) scale = kRecordHeadroom;
    PanelEpilogue epilogue;
    epilogue.Start(job_, {first_row, rows, 0, 0, 0, 0}, panel, row_scales);
    epilogue.Finish(0, rows, reinterpret_cast<float*>(sums));
  }

  const PanelJob& job_;
  const ActivationAsClamp clamp_;
};

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_INT8_DIRECT_EPILOGUE_H_
