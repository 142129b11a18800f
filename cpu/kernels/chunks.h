// Cuts the product on blocks into chunks, each of which is one call of the tile routine.
// matmul_jobs.h defines spans, and core/layout_plan.h defines lines.
#ifndef TFBS_CPU_KERNELS_CHUNKS_H_
#define TFBS_CPU_KERNELS_CHUNKS_H_

#include "cpu/kernels/matmul_jobs.h"
#include "cpu/simd/simd.h"

namespace tfbs::cpu::TFBS_ISA {

// Some outputs of one line and one span, and pieces of the blocks that add into them.
struct Chunk {
  static constexpr int kMaxPieces = 32;

  struct Piece {
    int64_t weight;  // the index of its first element in the blocks
    int64_t input, depth;
    float gate;
  };

  int64_t column, columns;
  int64_t span_begin;
  bool first;      // nothing has been added into these outputs yet
  bool ends_span;  // and nothing more will be added into the span
  int count;       // zero for a line with no block, or with all gated off
  Piece pieces[kMaxPieces];
};

// Gives the chunks of a range of outputs in order. A block that is deeper than max_depth() is cut
// into several pieces, and a block whose gate is zero is left out.
class ChunkWalk {
 public:
  // The outputs from `begin`, which starts a span, to `end`.
  ChunkWalk(const MatmulJob& job, int64_t begin, int64_t end)
      : job_(job),
        max_depth_(Min(job.lines.in_block, MatmulJob::kMaxDepth)),
        max_pieces_(Min<int>(MatmulJob::kMaxDepth / max_depth_, Chunk::kMaxPieces)),
        end_(end),
        column_(begin),
        span_begin_(begin),
        line_(begin / job.lines.out_block) {}

  int64_t max_depth() const { return max_depth_; }

  // False at the end, and the chunk is then empty.
  bool Next(Chunk& chunk) {
    chunk.count = 0;
    if (column_ >= end_) return false;
    const Lines& lines = job_.lines;
    const int64_t span_end = Min(span_begin_ + job_.span, end_);
    const int64_t line_end = (line_ + 1) * lines.out_block;
    chunk.column = column_;
    chunk.columns = Min(span_end, line_end) - column_;
    chunk.span_begin = span_begin_;
    chunk.first = entry_ < 0;
    if (chunk.first) entry_ = lines.starts[line_];
    const int64_t last_entry = lines.starts[line_ + 1];
    while (entry_ < last_entry && chunk.count < max_pieces_) TakePiece(chunk);
    if (entry_ == last_entry) {
      entry_ = -1;
      column_ += chunk.columns;
      if (column_ == line_end) ++line_;
    }
    chunk.ends_span = column_ == span_end;
    if (chunk.ends_span) span_begin_ = column_;
    return true;
  }

 private:
  void TakePiece(Chunk& chunk) {
    const Lines& lines = job_.lines;
    const Lines::Entry entry = lines.entries[entry_];
    const float gate = job_.args.weights.gate ? Load(job_.args.weights.gate, entry.block, 1)[0] : 1;
    const int64_t input = entry.source * lines.in_block + taken_;
    const int64_t left = Min(lines.in_block - taken_, lines.inputs - input);
    if (gate != 0) {
      const int64_t output = column_ - line_ * lines.out_block;
      const int64_t within = job_.args.weights.transpose ? output * lines.in_block + taken_
                                                         : taken_ * lines.out_block + output;
      chunk.pieces[chunk.count++] = {entry.block * lines.in_block * lines.out_block + within, input,
                                     Min(left, max_depth_), gate};
    }
    taken_ += max_depth_;
    if (left > max_depth_) return;
    taken_ = 0;
    ++entry_;
  }

  const MatmulJob& job_;
  const int64_t max_depth_;
  const int max_pieces_;
  const int64_t end_;
  int64_t column_, span_begin_, line_;
  int64_t entry_ = -1;  // negative between lines
  int64_t taken_ = 0;   // how many inputs of the entry's block are in earlier pieces
};

// The weights to fetch during piece i of the chunk before `next`.
TFBS_INLINE const void* WeightsAhead(const MatmulJob& job, const Chunk& next, int i) {
  const Input blocks = job.args.weights.values;
  if (next.count == 0) return blocks.data;
  const int64_t weight = next.pieces[Min(i, next.count - 1)].weight;
  return blocks.as<const char>() + weight * SizeOf(blocks.dtype);
}

// Adds a chunk into sums[row * job.span + column - span_begin], for a gemv job's float32 rows.
void MultiplyGemv(const MatmulJob& job, const Chunk& chunk, const Chunk& next, const float* x,
                  float* sums);

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_CHUNKS_H_
