// The filter gradient. The lanes run along the outputs of a strip, the tile routine's columns are
// the inputs of a piece, and its terms are the rows of a box.
#include "cpu/kernels/build.h"
#include "cpu/kernels/matrix_view.h"
#include "cpu/kernels/patch.h"

namespace tfbs::cpu::TFBS_ISA {
namespace {

class BoxGradient {
 public:
  BoxGradient(const ConvFilterGradJob& job, const Patch& patch, const float* values)
      : job_(job), patch_(patch), values_(values) {
    patch.ListRows(rows_);
  }

  void Run(const Strips::Piece& piece, float* totals, bool add) {
    const Indices outputs = job_.strips.strips[piece.strip].outputs;
    if (strip_ != piece.strip) Stage(outputs);
    strip_ = piece.strip;

    const int64_t rows = patch_.rows(), width = patch_.width();
    Term terms[Boxes::kMaxPositions];
    alignas(Vec) float sums[kSide * kSide];
    TileProduct product{};
    product.terms = terms;
    product.count = rows;
    product.columns = piece.inputs.count;
    product.column_offsets = piece.inputs.list;
    product.column_step = 1;
    product.vector_step = product.sums_step = kSide;
    product.scalar_step = patch_.slot_step();
    product.sums = sums;
    for (int64_t index = 0; index < patch_.taps(); ++index) {
      const Patch::Tap tap = patch_.tap(index);
      for (int64_t r = 0; r < rows; ++r) {
        terms[r] = {dy_ + r * width * kSide,
                    values_ + rows_[r].slot + tap.slot + piece.inputs.first, width, sums};
      }
      MultiplyStrip(product, outputs.count);
      Scatter(sums, kSide, {totals, DType::kFloat32}, TapWeights(job_.strips, piece, tap.filter),
              add);
    }
  }

 private:
  static constexpr int64_t kSide = Strips::kSide;

  void Stage(Indices outputs) {
    const int64_t width = patch_.width();
    for (int64_t r = 0; r < patch_.rows(); ++r) {
      Gather(job_.args.dy,
             {rows_[r].result, width, patch_.result_step(), outputs, patch_.result_channel_step()},
             dy_ + r * width * kSide, kSide);
    }
  }

  const ConvFilterGradJob& job_;
  const Patch& patch_;
  const float* const values_;
  int64_t strip_ = -1;  // whose outputs are in dy_
  Patch::Row rows_[Boxes::kMaxPositions];
  alignas(Vec) float dy_[Boxes::kMaxPositions * kSide];
};

}  // namespace

void ConvFilterGrad(const ConvFilterGradJob& job, int64_t task, int worker) {
  const ConvGeometry& geometry = job.args.geometry;
  const ConvPhase phase = GetPhase(geometry, false, 0);
  const int64_t share = task % job.shares, split = task / job.shares;
  const int64_t boxes = job.boxes.size(), pieces = job.strips.num_pieces;
  const int64_t first = boxes * split / job.splits;
  float* const totals = job.sums + split * geometry.taps() * job.strips.tap_weights;
  float* const values = job.patch.of(worker);
  for (int64_t box = first; box < boxes * (split + 1) / job.splits; ++box) {
    const Patch patch(geometry, phase, job.boxes, box, job.strips);
    patch.Fill(job.args.x, values);
    BoxGradient gradient(job, patch, values);
    for (int64_t i = pieces * share / job.shares; i < pieces * (share + 1) / job.shares; ++i) {
      gradient.Run(job.strips.pieces[i], totals, box > first);
    }
  }
}

}  // namespace tfbs::cpu::TFBS_ISA
