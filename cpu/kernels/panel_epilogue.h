// The epilogue of the product by panels: scales int8 sums, adds the bias and the residual, applies
// the activation, and rounds to the result's dtype.
#ifndef TFBS_CPU_KERNELS_PANEL_EPILOGUE_H_
#define TFBS_CPU_KERNELS_PANEL_EPILOGUE_H_

#include "cpu/kernels/activation.h"
#include "cpu/kernels/panel_microkernel.h"

namespace tfbs::cpu::TFBS_ISA {

// Turns the sums of a panel into its part of the result. `x_scales` is null unless the weights are
// int8, and then has the scale of each row of the row block.
class PanelEpilogue {
 public:
  void Start(const PanelJob& job, const RowBlock& block, int64_t panel, const float* x_scales) {
    args_ = &job.args;
    const ResultPart part = job.args.PartWith(panel * kTileSide, job.outputs);
    const int64_t column = panel * kTileSide - part.first;
    y_ = part.y;
    activation_ = part.activation;
    stride_ = part.width;
    start_ = block.first_row * stride_ + column;
    columns_ = Min<int64_t>(kTileSide, stride_ - column);
    x_scales_ = x_scales;
    residual_ = job.residual;
    is_leaky_ = static_cast<bool>(job.slopes);
    is_direct_ = !args_->preactivation && y_.dtype == DType::kFloat32 && columns_ % kLanes == 0;
    // In a model, the bias and the scales come from main memory in every call, so those of a later
    // panel are prefetched.
    const int64_t later = block.bias + (panel + 4) * kTileSide;
    if (args_->bias) Prefetch(args_->bias.data, later * SizeOf(args_->bias.dtype));
    if (x_scales) Prefetch(args_->weights.scales.data, later * sizeof(float));
    for (int v = 0; v < kPanelVectors; ++v) {
      const int64_t at = block.bias + panel * kTileSide + v * kLanes;
      bias_[v] = args_->bias && Count(v) ? Load(args_->bias, at, Count(v)) : Vec{};
      weight_scales_[v] = x_scales && Count(v) ? Load(args_->weights.scales, at, Count(v)) : Vec{};
      slopes_[v] = is_leaky_ && Count(v) ? Load(job.slopes, at, Count(v)) : Vec{};
    }
  }

  // Writes `rows` rows from row `first` of the row block on. It may overwrite the sums.
  TFBS_LOOP void Finish(int64_t first, int rows, float* sums) const {
    if (TFBS_RARELY(!is_direct_)) return FinishGeneral(first, rows, sums);
    const int64_t start = start_ + first * stride_, stride = stride_;
    float* const y = y_.as<float>() + start;
    const float* const residual = residual_ ? residual_.as<const float>() + start : nullptr;
    const float* const x_scales = x_scales_ ? x_scales_ + first : nullptr;
    // No prefetcher follows a panel down the rows.
    for (int64_t row = 0, at = rows * stride * sizeof(float); row < rows; ++row) {
      PrefetchToWrite(y + row * stride, at);
      if (residual) Prefetch(residual + row * stride, at);
    }
    for (int v = 0; v * kLanes < columns_; ++v) {
      const Vec bias = bias_[v], scale = weight_scales_[v];
      WithActivationOf(v, [&](auto activate) {
        for (int64_t row = 0, at = v * kLanes; row < rows; ++row, at += stride) {
          Vec z = Load(sums + row * kTileSide + v * kLanes);
          if (x_scales) z = z * scale * x_scales[row];
          z += bias;
          if (residual) z += Load(residual + at);
          Store(y + at, activate(z));
        }
      });
    }
  }

#if TFBS_LANES == 16
  // The same for up to 16 rows of int8 sums that lie as [output, row].
  TFBS_LOOP void FinishTransposed(int64_t first, int rows, float* sums) const {
    Vec square[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = Load(sums + i * kLanes);
    Transpose(square);
    const ActivationAsClamp clamp(activation_);
    if (!is_direct_ || rows < kLanes || clamp.rest != Activation::kNone) {
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) Store(sums + i * kLanes, square[i]);
      return Finish(first, rows, sums);
    }
    // The usual case goes straight from the registers to the result.
    const int64_t start = start_ + first * stride_, stride = stride_;
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row) {
      square[row] = square[row] * weight_scales_[0] * x_scales_[first + row] + bias_[0];
    }
    if (residual_) {
      const float* residual = residual_.as<const float>() + start;
#pragma GCC unroll 16
      for (int row = 0; row < kLanes; ++row, residual += stride) {
        Prefetch(residual, kCacheLineBytes);
        square[row] += Load(residual);
      }
    }
    if (activation_ != Activation::kNone) {
#pragma GCC unroll 16
      for (Vec& z : square) z = Clamp(z, Splat(clamp.least), Splat(clamp.most));
    } else if (is_leaky_) {
#pragma GCC unroll 16
      for (Vec& z : square) z = LeakyRelu(z, slopes_[0]);
    }
    float* y = y_.as<float>() + start;
#pragma GCC unroll 16
    for (int row = 0; row < kLanes; ++row, y += stride) {
      PrefetchToWrite(y, kCacheLineBytes);  // for the next panel
      Store(y, square[row]);
    }
  }
#endif

 private:
  int Count(int v) const { return Max(0, Lanes(columns_ - v * kLanes)); }

  // As WithActivation, for vector `v` of the panel.
  template <class Loop>
  TFBS_INLINE void WithActivationOf(int v, Loop loop) const {
    if (!is_leaky_) return WithActivation(activation_, loop);
    loop([slope = slopes_[v]](Vec z) { return LeakyRelu(z, slope); });
  }

  // The slow path, for any dtype and width. Each stage is a pass of its own over the sums.
  __attribute__((noinline)) void FinishGeneral(int64_t first, int rows, float* sums) const {
    for (int row = 0; row < rows; ++row) {
      for (int v = 0; v < kPanelVectors; ++v) {
        float* const own = sums + row * kTileSide + v * kLanes;
        Vec z = Load(own);
        if (x_scales_) z = z * weight_scales_[v] * x_scales_[first + row];
        z += bias_[v];
        const int64_t at = start_ + (first + row) * stride_ + v * kLanes;
        Store(own, residual_ && Count(v) ? z + Load(residual_, at, Count(v)) : z);
      }
    }
    if (args_->preactivation) Write(args_->preactivation, first, rows, sums);
    for (int v = 0; v < kPanelVectors; ++v) {
      WithActivationOf(v, [&](auto activate) {
        for (int i = v * kLanes; i < rows * kTileSide; i += kTileSide) {
          Store(sums + i, activate(Load(sums + i)));
        }
      });
    }
    Write(y_, first, rows, sums);
  }

  void Write(Output to, int64_t first, int rows, const float* values) const {
    for (int row = 0; row < rows; ++row, values += kTileSide) {
      const int64_t at = start_ + (first + row) * stride_;
      ForVectors(columns_, [&](int64_t i, auto n) { Store(to, at + i, Load(values + i), n); });
    }
  }

  const MatmulArgs* args_;
  Output y_;
  Input residual_;
  bool is_direct_;  // whole vectors of float32 go straight to y
  Activation activation_;
  bool is_leaky_;
  int64_t stride_, start_;
  int columns_;
  const float* x_scales_;
  Vec bias_[kPanelVectors], weight_scales_[kPanelVectors], slopes_[kPanelVectors];
};

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_PANEL_EPILOGUE_H_
