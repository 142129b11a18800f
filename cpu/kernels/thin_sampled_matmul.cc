// The sampled product for a thin layer (see matmul_jobs.h), which reads a and b in place.
//
// A few rows of both go through all of a task's blocks, whose sums stay in L2. Meanwhile the next
// rows are prefetched in the order of memory, first those of a and then those of b.
#include "cpu/kernels/build.h"
#include "cpu/kernels/tile.h"

namespace tfbs::cpu::TFBS_ISA {

void ThinSampledMatmul(const ThinSampledMatmulJob& job, int64_t task, int) {
  constexpr int64_t kDepth = 64;  // the rows of one call of the tile routine
  const Lines& lines = job.lines;
  const int64_t split = task / job.shares, share = task % job.shares;
  const int64_t all_lines = lines.outputs / lines.out_block;
  const int64_t begin = all_lines * share / job.shares, end = all_lines * (share + 1) / job.shares;
  const int64_t first_row = job.args.rows * split / job.splits;
  const int64_t end_row = job.args.rows * (split + 1) / job.splits;
  const int64_t block_size = lines.in_block * lines.out_block;
  float* const sums = job.sums + split * lines.starts[all_lines] * block_size;
  const int64_t calls =
      (lines.starts[end] - lines.starts[begin]) * CeilDiv(lines.out_block, kTileLanes);
  if (calls == 0) return;

  Term term;
  TileProduct product{};
  product.terms = &term;
  product.count = 1;
  product.columns = lines.in_block;
  product.vector_step = lines.outputs;
  product.scalar_step = lines.inputs;
  product.column_step = 1;
  product.sums_step = lines.out_block;
  const int64_t a_row_bytes = 4 * lines.inputs, b_row_bytes = 4 * lines.outputs;
  product.ahead_bytes = Min<int64_t>(4, CeilDiv(a_row_bytes + b_row_bytes, calls * lines.in_block));
  for (int64_t row = first_row; row < end_row; row += kDepth) {
    const float* const a = job.args.a.as<const float>() + row * lines.inputs;
    const float* const b = job.args.b.as<const float>() + row * lines.outputs;
    term.depth = Min(kDepth, end_row - row);
    product.accumulate = row > first_row;
    const auto ahead = [=, depth = term.depth](int64_t fetched) {
      const uintptr_t next_a = reinterpret_cast<uintptr_t>(a) + depth * a_row_bytes;
      const uintptr_t next_b = reinterpret_cast<uintptr_t>(b) + depth * b_row_bytes;
      const int64_t of_b = fetched - depth * a_row_bytes;
      return reinterpret_cast<const void*>(of_b < 0 ? next_a + fetched : next_b + of_b);
    };
    for (int64_t line = begin, fetched = 0; line < end; ++line) {
      for (int64_t column = 0; column < lines.out_block; column += kTileLanes) {
        product.lanes = Min<int64_t>(kTileLanes, lines.out_block - column);
        term.vectors = b + line * lines.out_block + column;
        for (int64_t i = lines.starts[line]; i < lines.starts[line + 1]; ++i) {
          term.scalars = a + lines.entries[i].source * lines.in_block;
          term.ahead = ahead(fetched);
          fetched += term.depth * lines.in_block * product.ahead_bytes;
          product.sums = sums + lines.entries[i].block * block_size + column;
          MultiplyTile(product);
        }
      }
    }
  }
}

}  // namespace tfbs::cpu::TFBS_ISA
