// Convolution and its adjoint, on unpacked filters.
//
// A task copies what a box of result positions reads into a patch (patch.h), and multiplies that by
// each strip of the weights (strips.h). The lanes run along the outputs of a strip, and the tile
// routine's columns are positions, which it reads from the patch through a table.
#include "cpu/kernels/activation.h"
#include "cpu/kernels/build.h"
#include "cpu/kernels/matrix_view.h"
#include "cpu/kernels/pack.h"
#include "cpu/kernels/patch.h"

namespace tfbs::cpu::TFBS_ISA {
namespace {

// A list of offsets into the result, in ascending order.
struct Places {
  const int64_t* offsets;
  int64_t count;
};

// result[rows[r] + lanes[j]] = activation(z[r * step + j]).
template <class T>
TFBS_LOOP void WriteActivated(T* result, Activation activation, Places rows, Places lanes,
                              const float* z, int64_t step) {
  for (int64_t r = 0; r < rows.count; ++r, z += step) {
    T* const row = result + rows.offsets[r];
    for (int64_t i = 0; i < lanes.count; i += kLanes) {
      const int count = Lanes(lanes.count - i);
      const int64_t* const at = lanes.offsets + i;
      const Vec y = Activate(activation, Load(z + i));
      if (at[count - 1] - at[0] != count - 1) {
        T values[kLanes];
        Store(values, y);
        for (int j = 0; j < count; ++j) row[at[j]] = values[j];
      } else if (count == kLanes) {
        Store(row + at[0], y);
      } else {
        Store(row + at[0], y, count);
      }
    }
  }
}

// One worker's product of one box. The sums of a strip are [positions, kSide].
class BoxProduct {
 public:
  BoxProduct(const ConvJob& job, const Patch& patch, const float* values)
      : job_(job), patch_(patch), values_(values), positions_(patch.rows() * patch.width()) {
    Patch::Row rows[kPositions];
    patch.ListRows(rows);
    for (int64_t r = 0, p = 0; r < patch.rows(); ++r) {
      for (int64_t i = 0; i < patch.width(); ++i, ++p) {
        slots_[p] = rows[r].slot + i * patch.slot_step();
        places_[p] = rows[r].result + i * patch.result_step();
      }
    }
  }

  void Run(const Strips::Strip& strip) {
    Start(strip.outputs);
    const int64_t taps = patch_.taps();
    for (int64_t i = strip.begin; i < strip.end; ++i) {
      const Strips::Piece& piece = job_.strips.pieces[i];
      for (int64_t tap = 0; tap < taps; ++tap) {
        if (depth_ + piece.inputs.count > kDepth) Multiply(strip.outputs.count);
        Stage(piece, patch_.tap(tap));
      }
    }
    if (depth_ > 0) Multiply(strip.outputs.count);
    Finish(strip.outputs);
  }

 private:
  static constexpr int64_t kSide = Strips::kSide, kPositions = Boxes::kMaxPositions;
  static constexpr int64_t kDepth = 160;  // of the staged weights, which stay in L1

  void Start(Indices outputs) {
    alignas(Vec) float bias[kSide] = {};
    if (job_.args.bias) Gather(job_.args.bias, {0, 1, 0, outputs, 1}, bias, 0);
    for (int64_t i = 0; i < outputs.count; i += kLanes) {
      const Vec start = Load(bias + i);
      for (int64_t p = 0; p < positions_; ++p) Store(sums_ + p * kSide + i, start);
    }
  }

  void Stage(const Strips::Piece& piece, Patch::Tap tap) {
    float* const weights = weights_ + depth_ * kSide;
    Gather(job_.args.filters, TapWeights(job_.strips, piece, tap.filter), weights, kSide);
    const int64_t run = piece.inputs.list ? 1 : piece.inputs.count;
    for (int64_t k = 0; k < piece.inputs.count; k += run) {
      terms_[count_++] = {weights + k * kSide, values_ + tap.slot + piece.inputs[k], run, nullptr};
    }
    depth_ += piece.inputs.count;
  }

  void Multiply(int64_t width) {
    TileProduct product{};
    product.terms = terms_;
    product.count = count_;
    product.accumulate = true;
    product.columns = positions_;
    product.column_offsets = slots_;
    product.vector_step = product.sums_step = kSide;
    product.scalar_step = 1;
    product.sums = sums_;
    MultiplyStrip(product, width);
    depth_ = count_ = 0;
  }

  void Finish(Indices outputs) const {
    int64_t offsets[kSide];
    for (int64_t j = 0; j < outputs.count; ++j) {
      offsets[j] = outputs[j] * patch_.result_channel_step();
    }
    const Places channels{offsets, outputs.count};
    if (!job_.args.geometry.channels_first)
      return Write({places_, positions_}, channels, sums_, kSide);
    alignas(Vec) float planes[kSide * kPositions];
    PackColumns({{sums_, DType::kFloat32}, 0, kSide, positions_, outputs.count}, planes,
                kPositions);
    Write(channels, {places_, positions_}, planes, kPositions);
  }

  void Write(Places rows, Places lanes, const float* z, int64_t step) const {
    const ConvArgs& args = job_.args;
    WithType(args.y.dtype, [&](auto type) {
      using T = decltype(type);
      WriteActivated(args.y.as<T>(), args.activation, rows, lanes, z, step);
      if (!args.preactivation) return;
      WriteActivated(args.preactivation.as<T>(), Activation::kNone, rows, lanes, z, step);
    });
  }

  const ConvJob& job_;
  const Patch& patch_;
  const float* const values_;
  const int64_t positions_;
  int64_t slots_[kPositions], places_[kPositions];  // of each position, in the patch and the result
  int64_t depth_ = 0, count_ = 0;
  Term terms_[kDepth];
  alignas(Vec) float weights_[kDepth * kSide];
  alignas(Vec) float sums_[kPositions * kSide];
};

}  // namespace

void Conv(const ConvJob& job, int64_t task, int worker) {
  const ConvArgs& args = job.args;
  const int64_t share = task % job.shares, strips = job.strips.num_strips;
  float* const values = job.patch.of(worker);
  for (int64_t phase = NumPhases(args.geometry, args.transpose); phase-- > 0;) {
    const Patch patch(args.geometry, GetPhase(args.geometry, args.transpose, phase), job.boxes,
                      task / job.shares, job.strips);
    if (patch.rows() * patch.width() == 0) continue;
    if (patch.taps() > 0) patch.Fill(args.x, values);
    BoxProduct product(job, patch, values);
    for (int64_t i = strips * share / job.shares; i < strips * (share + 1) / job.shares; ++i) {
      product.Run(job.strips.strips[i]);
    }
  }
}

}  // namespace tfbs::cpu::TFBS_ISA
