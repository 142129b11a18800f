#include "cpu/kernels/build.h"
#include "cpu/simd/simd.h"

namespace tfbs::cpu::TFBS_ISA {
namespace {

// Calls visit(start, rows) for each tap of each block of a line, with its rows within the matrix.
template <class Visit>
void ForBlocks(const L2NormalizeJob& job, int64_t line, Visit visit) {
  const Lines& lines = job.lines;
  for (int64_t tap = 0; tap < job.taps; ++tap) {
    for (int64_t i = lines.starts[line]; i < lines.starts[line + 1]; ++i) {
      const Lines::Entry entry = lines.entries[i];
      visit((tap * job.num_blocks + entry.block) * lines.in_block * lines.out_block,
            Min(lines.in_block, lines.inputs - entry.source * lines.in_block));
    }
  }
}

// One vector of output features, from `column` of the line's blocks.
template <class T>
TFBS_LOOP void NormalizeFeatures(const L2NormalizeJob job, int64_t line, int64_t column) {
  const int64_t stride = job.lines.out_block, feature = line * stride + column;
  const int width = Lanes(stride - column);
  const int valid = Max<int64_t>(0, Min<int64_t>(width, job.lines.outputs - feature));
  const T *weights = job.weights.as<const T>(), *dy = job.dy.as<const T>();

  Vec squares{}, dot{};
  ForBlocks(job, line, [&](int64_t start, int64_t rows) {
    Vec block_squares{}, block_dot{};
    for (int64_t row = 0, at = start + column; row < rows; ++row, at += stride) {
      const Vec w = Load(weights + at, valid);
      block_squares = Fma(w, w, block_squares);
      if (job.dy) block_dot = Fma(w, Load(dy + at, valid), block_dot);
    }
    squares += block_squares;
    dot += block_dot;
  });

  const Ints clamped = squares < job.epsilon;
  const Vec inverse = 1.0f / Sqrt(clamped ? Splat(job.epsilon) : squares);
  const Vec scale = job.gain && valid ? Load(job.gain, feature, valid) * inverse : inverse;
  const Vec dgain = dot == 0.0f ? Vec{} : dot * inverse;
  const Vec along = clamped ? Vec{} : dgain * inverse;
  if (job.dgain && valid) Store(job.dgain, feature, dgain, valid);

  ForBlocks(job, line, [&](int64_t start, int64_t rows) {
    for (int64_t row = 0, at = start + column; row < job.lines.in_block; ++row, at += stride) {
      Vec v{};
      if (row < rows) {
        v = Load(weights + at, valid);
        if (job.dy) v = Fma(v, -along, Load(dy + at, valid));
        v = Keep(v * scale, valid);
      }
      Store(job.result.as<T>() + at, v, width);
    }
  });
}

}  // namespace

void L2Normalize(const L2NormalizeJob& job, int64_t line, int) {
  for (int64_t column = 0; column < job.lines.out_block; column += kLanes) {
    WithType(job.weights.dtype,
             [&](auto type) { NormalizeFeatures<decltype(type)>(job, line, column); });
  }
}

}  // namespace tfbs::cpu::TFBS_ISA
