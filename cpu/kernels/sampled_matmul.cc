// The sampled product: only the layout's blocks of a^T b, as the gradient of the weights needs.
//
// A block's rows are cut into pieces and its columns into strips (see SampledMatmulJob). The lanes
// run along a strip's columns.
#include "cpu/kernels/build.h"
#include "cpu/kernels/pack.h"
#include "cpu/kernels/tile.h"

namespace tfbs::cpu::TFBS_ISA {
namespace {

using Sampled = SampledMatmulJob;

// The rows of this pass in words. With `pairs` two rows share a word, and an odd one is padded.
int64_t PackedDepth(const Sampled& job) { return (job.rows + job.pairs) >> job.pairs; }

float* PackedPiece(const Sampled& job, int64_t block_row, int64_t piece) {
  return job.packed_a + (block_row * job.pieces + piece) * PackedDepth(job) * job.piece;
}

// How many rows of this piece lie within the block and the matrix; may be negative.
int64_t PieceHeight(const Sampled& job, int64_t block_row, int64_t piece) {
  const int64_t height = Min(job.lines.in_block, job.lines.inputs - block_row * job.lines.in_block);
  return Min(job.piece, height - piece * job.piece);
}

void PackOperand(const Sampled& job, const Window& window, float* to, int64_t step) {
  if (job.pairs) return PackRowPairs(window, to, step);
  PackRows(window, 1, to, step);
}

// One strip of b, and its products with pieces of a.
class StripProduct {
 public:
  StripProduct(const Sampled& job, int64_t line, int64_t strip, int worker)
      : job_(job),
        column_(strip * job.strip),
        width_(Min(job.strip, job.lines.out_block - column_)),
        valid_(
            Max<int64_t>(0, Min(width_, job.lines.outputs - line * job.lines.out_block - column_))),
        step_(RoundUp(valid_, kLanes)),
        start_(job.first_row * job.lines.outputs + line * job.lines.out_block + column_),
        packed_(job.packed_b.of(worker)) {
    const int64_t outputs = job.lines.outputs, depth = PackedDepth(job);
    if (valid_ == 0) return;
    // Whatever the idle lanes held might be subnormal, and slow.
    for (int64_t k = 1; step_ != valid_ && k <= depth; ++k) {
      Store(packed_ + k * step_ - kLanes, Vec{});
    }
    PackOperand(job, {job.args.b, start_, outputs, job.rows, valid_}, packed_, step_);
  }

  // Prefetches one of `parts` parts of the next strip, which this worker is likely to take next.
  void PrefetchNextStrip(int64_t part, int64_t parts) const {
    const int64_t begin = job_.rows * part / parts, end = job_.rows * (part + 1) / parts;
    const int64_t outputs = job_.lines.outputs;
    PrefetchWindow({job_.args.b, start_ + width_ + begin * outputs, outputs, end - begin, width_});
  }

  void Run(Lines::Entry entry, int64_t piece, const float* ahead) const {
    alignas(Vec) float sums[Sampled::kPiece * kTileLanes];
    const int64_t height = valid_ > 0 && job_.rows > 0 ? PieceHeight(job_, entry.source, piece) : 0;
    const Output out = Destination();
    PrefetchWindow({{out.data, out.dtype},
                    Place(entry.block, piece),
                    job_.lines.out_block,
                    job_.piece,
                    width_});
    if (height > 0) Multiply(PackedPiece(job_, entry.source, piece), height, ahead, sums);
    Finish(entry.block, piece, height, sums);
  }

 private:
  // The last pass writes the blocks, and the others the sums that they carry on.
  Output Destination() const {
    const bool is_last = job_.first_row + job_.rows == job_.args.rows;
    return is_last ? job_.args.blocks : Output{job_.carried, DType::kFloat32};
  }

  // Where this strip of a piece starts, in the blocks and in their carried sums.
  int64_t Place(int64_t block, int64_t piece) const {
    return (block * job_.lines.in_block + piece * job_.piece) * job_.lines.out_block + column_;
  }

  void Multiply(const float* a, int64_t height, const float* ahead, float* sums) const {
    constexpr int64_t kDepth = 128;  // keeps the operands of a call near L1
    const int64_t depth = PackedDepth(job_);
    Term term;
    TileProduct product{};
    product.terms = &term;
    product.count = 1;
    product.pairs = job_.pairs;
    product.lanes = valid_;
    product.columns = height;
    product.vector_step = step_;
    product.scalar_step = job_.piece;
    product.column_step = 1;
    product.ahead_bytes = sizeof(float);
    product.sums = sums;
    product.sums_step = kTileLanes;
    for (int64_t k = 0; k < depth; k += kDepth) {
      term = {packed_ + k * step_, a + k * job_.piece, Min(kDepth, depth - k),
              k + kDepth < depth ? a + (k + kDepth) * job_.piece : ahead};
      product.accumulate = k > 0;
      MultiplyTile(product);
    }
  }

  // Writes the whole piece, with zeros where it overhangs.
  TFBS_LOOP void Finish(int64_t block, int64_t piece, int64_t height, const float* sums) const {
    const int64_t block_rows = job_.lines.in_block, stride = job_.lines.out_block;
    const int64_t rows = Min(job_.piece, block_rows - piece * job_.piece), valid = valid_;
    const float* const before = job_.first_row > 0 ? job_.carried : nullptr;
    const Output out = Destination();
    // The usual piece is whole vectors of float32, and needs no masks.
    const bool is_plain =
        out.dtype == DType::kFloat32 && height == rows && step_ == width_ && valid == width_;
    int64_t start = Place(block, piece);
    for (int64_t row = 0; row < rows; ++row, start += stride, sums += kTileLanes) {
      if (is_plain) {
        float* const to = out.as<float>() + start;
        for (int64_t i = 0; i < valid; i += kLanes) {
          Store(to + i, before ? Load(sums + i) + Load(before + start + i) : Load(sums + i));
        }
        continue;
      }
      ForVectors(width_, [=](int64_t i, auto n) {
        Vec sum = row < height && i < valid ? Keep(Load(sums + i), Lanes(valid - i)) : Vec{};
        if (before) sum += Load(before + start + i, n);
        Store(out, start + i, sum, n);
      });
    }
  }

  const Sampled& job_;
  const int64_t column_, width_;  // within the block
  const int64_t valid_;           // the width within the matrix
  const int64_t step_;
  const int64_t start_;  // of the strip in b
  float* const packed_;
};

}  // namespace

void PackSampled(const Sampled& job, int64_t task, int) {
  const int64_t inputs = job.lines.inputs, row = task * Sampled::kPackRows;
  const int64_t rows = Min(Sampled::kPackRows, job.rows - row);
  for (int64_t block_row = 0; block_row * job.lines.in_block < inputs; ++block_row) {
    for (int64_t piece = 0, height; (height = PieceHeight(job, block_row, piece)) > 0; ++piece) {
      const int64_t input = block_row * job.lines.in_block + piece * job.piece;
      PackOperand(job, {job.args.a, (job.first_row + row) * inputs + input, inputs, rows, height},
                  PackedPiece(job, block_row, piece) + (row >> job.pairs) * job.piece, job.piece);
    }
  }
}

void SampledMatmul(const Sampled& job, int64_t task, int worker) {
  const int64_t share = task % job.shares, strip = task / job.shares % job.strips;
  const int64_t line = task / job.shares / job.strips;
  const Lines::Entry* entries = job.lines.entries + job.lines.starts[line];
  const int64_t pieces = (job.lines.starts[line + 1] - job.lines.starts[line]) * job.pieces;
  const int64_t begin = pieces * share / job.shares, end = pieces * (share + 1) / job.shares;
  if (begin == end) return;
  const StripProduct product(job, line, strip, worker);
  for (int64_t i = begin; i < end; ++i) {
    const int64_t next = Min(i + 1, end - 1);
    product.PrefetchNextStrip(i - begin, end - begin);
    product.Run(entries[i / job.pieces], i % job.pieces,
                PackedPiece(job, entries[next / job.pieces].source, next % job.pieces));
  }
}

}  // namespace tfbs::cpu::TFBS_ISA
