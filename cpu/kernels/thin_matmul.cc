// The product on blocks for a thin layer (see matmul_jobs.h). It needs vectors of 16 lanes.
//
// The lanes run along 16 outputs, so x is read in place, and the sums go from the registers
// straight to the result. Memory is then read and written while the products run.
#include "cpu/kernels/activation.h"
#include "cpu/kernels/build.h"
#include "cpu/kernels/pack.h"
#include "cpu/kernels/paired_sums.h"

namespace tfbs::cpu::TFBS_ISA {
namespace {

// Multiplies kRows rows of x at a time by all the weights.
class ThinProduct {
  static constexpr int kRows = ThinMatmulJob::kRows;

 public:
  explicit ThinProduct(const ThinMatmulJob& job) : job_(job), lines_(job.lines) {
    const int64_t blocks = lines_.starts[lines_.outputs / lines_.out_block];
    const int64_t tiles = blocks * lines_.in_block * lines_.out_block / kTileSize;
    ahead_vectors_ = Min<int64_t>(CeilDiv(kRows * lines_.inputs / kLanes, tiles), kRows);
  }

  void Run(int64_t first_row) {
    const MatmulArgs& args = job_.args;
    const int64_t start = first_row * lines_.outputs;
    const float* const x = args.x.as<const float>() + first_row * lines_.inputs;
    float* const y = args.y.as<float>() + start;
    float* const z = args.preactivation ? args.preactivation.as<float>() + start : y;
    ahead_ = reinterpret_cast<uintptr_t>(x + kRows * lines_.inputs);
    for (int64_t line = 0, output = 0; output < lines_.outputs; ++line) {
      for (int64_t column = 0; column < lines_.out_block; column += kLanes, output += kLanes) {
        PrefetchResults(z + output);
        if (z != y) PrefetchResults(y + output);
        Multiply(x, line, column, z + output);
        if (z != y || args.activation != Activation::kNone) Activate(z + output, y + output);
      }
    }
  }

 private:
  // Their cache lines arrive while the sums are made.
  TFBS_INLINE void PrefetchResults(const float* results) const {
#pragma GCC unroll 12
    for (int row = 0; row < kRows; ++row, results += lines_.outputs) PrefetchToWrite(results, 0);
  }

  // The microkernel: one vector of a line's outputs, from its `column` on.
  TFBS_LOOP void Multiply(const float* x, int64_t line, int64_t column, float* z) {
    const int64_t depth = lines_.in_block, step = lines_.out_block;
    const int64_t row_bytes = lines_.inputs * sizeof(float), ahead_vectors = ahead_vectors_;
    uintptr_t ahead = ahead_;
    PairedSums<kRows> sums;
    const Lines::Entry* const end = lines_.entries + lines_.starts[line + 1];
    for (const auto* entry = lines_.entries + lines_.starts[line]; entry != end; ++entry) {
      const float* weights = job_.blocks + entry->block * depth * step + column;
      for (int64_t first = 0; first < depth; first += kTileSide) {
        // Three rows share a pointer, since there are too few registers for one each.
        const char* rows[kRows / 3];
#pragma GCC unroll 4
        for (int i = 0; i < kRows / 3; ++i) {
          rows[i] =
              reinterpret_cast<const char*>(x + entry->source * depth + first) + 3 * i * row_bytes;
        }
        for (int64_t i = 0; i < ahead_vectors; ++i, ahead += sizeof(Vec)) PrefetchToL2(ahead);
#pragma GCC unroll 8
        for (int input = 0; input < kTileSide; input += 2, weights += 2 * step) {
#pragma GCC unroll 4
          for (const char*& row : rows) asm("" : "+r"(row));  // or each row would get a register
          sums.Add(Load(weights), Load(weights + step), [&](int row) {
            return reinterpret_cast<const float*>(rows[row / 3] + row % 3 * row_bytes) + input;
          });
        }
      }
    }
    ahead_ = ahead;
    const Vec bias = job_.args.bias ? Load(job_.args.bias, line * step + column, Full{}) : Vec{};
    const int64_t stride = lines_.outputs;
#pragma GCC unroll 12
    for (int row = 0; row < kRows; ++row) Store(z + row * stride, sums.Total(row) + bias);
  }

  TFBS_LOOP void Activate(const float* z, float* y) const {
    const int64_t stride = lines_.outputs;
    WithActivation(job_.args.activation, [=](auto activate) {
      for (int64_t i = 0; i < kRows * stride; i += stride) Store(y + i, activate(Load(z + i)));
    });
  }

  const ThinMatmulJob& job_;
  const Lines& lines_;
  // The next rows of x are prefetched in the order of memory, this many vectors with each tile.
  int64_t ahead_vectors_;
  uintptr_t ahead_;
};

}  // namespace

void TransposeBlocks(const ThinMatmulJob& job, int64_t line, int) {
  const Lines& lines = job.lines;
  for (int64_t i = lines.starts[line]; i < lines.starts[line + 1]; ++i) {
    const int64_t start = lines.entries[i].block * lines.in_block * lines.out_block;
    PackColumns({job.args.weights.values, start, lines.in_block, lines.out_block, lines.in_block},
                job.transposed + start, lines.out_block);
  }
}

void ThinMatmul([[maybe_unused]] const ThinMatmulJob& job, [[maybe_unused]] int64_t task, int) {
  if constexpr (kLanes == kTileSide) {
    constexpr int kRows = ThinMatmulJob::kRows;
    const int64_t rows = job.args.rows, calls = rows / kRows;
    const int64_t end = task + 1 < job.tasks ? calls * (task + 1) / job.tasks * kRows : rows;
    ThinProduct product(job);
    // The last call goes back over some of this task's rows, so that it too has enough.
    for (int64_t row = calls * task / job.tasks * kRows; row < end; row += kRows) {
      product.Run(Min(row, end - kRows));
    }
  }
}

}  // namespace tfbs::cpu::TFBS_ISA
