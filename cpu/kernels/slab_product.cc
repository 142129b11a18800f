// The grouped products in float32 with 16 lanes. x is read in place.
//
// A group's matrix comes from main memory and meets few rows. Going down its panels would read only
// a few cache lines of each page. So this kernel takes the matrix in square slabs. While all the
// rows meet one slab in L2, the next is prefetched in the order of memory. The sums wait in the
// result from one slab to the next of the same outputs.
#include "cpu/kernels/panel_product.h"

namespace tfbs::cpu::TFBS_ISA {
namespace {

// The microkernel's size.
constexpr int kSlabRows = 6, kSlabVectors = 4, kSlabColumns = kSlabVectors * kLanes;
// A slab is staged if this many calls of the microkernel will read it. The first call does that,
// and only for kSlabRows rows. With so many calls, an even spread of the rows gives it that many.
constexpr int kCallsToStage = 6;
static_assert(kCallsToStage >= kSlabRows);

struct Slab {
  int64_t first_input, inputs, first_output, outputs;
  const float* weights;
};

// Goes through the cache lines of some rows of a matrix.
class RowPrefetcher {
 public:
  RowPrefetcher() = default;
  RowPrefetcher(const float* first, int64_t rows, int64_t columns, int64_t stride)
      : at_(reinterpret_cast<uintptr_t>(first)),
        row_bytes_(RoundUp(columns * sizeof(float), kCacheLineBytes)),
        stride_bytes_(stride * sizeof(float)),
        row_end_(at_ + row_bytes_),
        end_(at_ + rows * stride_bytes_) {}

  TFBS_INLINE void Fetch(int lines) {
    for (; lines > 0 && at_ < end_; --lines) {
      PrefetchToL2(at_);
      at_ += kCacheLineBytes;
      if (at_ < row_end_) continue;
      row_end_ += stride_bytes_;
      at_ = row_end_ - row_bytes_;
    }
  }

 private:
  uintptr_t at_, row_bytes_, stride_bytes_, row_end_, end_;
};

// With kTransposedX, the rows of x lie side by side, as in the gradient of the weights.
template <bool kTransposedX>
class SlabTask {
  static constexpr int kStep = 8;  // the inputs between two rounds of prefetching

 public:
  SlabTask(const PanelJob& job, int64_t index, int worker)
      : job_(job),
        index_(index),
        block_(job.blocks[job.tasks[index].block]),
        staged_(job.slab.of(worker)) {}

  void Run() {
    const RowTasks::Task task = job_.tasks[index_];
    const int64_t end = OutputOf(task.end);
    for (Slab slab = SlabAt(block_, 0, OutputOf(task.begin), end); slab.outputs > 0;) {
      const int64_t next_input = slab.first_input + slab.inputs;
      const bool ends_sums = next_input == block_.inputs;
      const Slab next = ends_sums ? SlabAt(block_, 0, slab.first_output + slab.outputs, end)
                                  : SlabAt(block_, next_input, slab.first_output, end);
      PlanPrefetching(slab, next.outputs > 0 ? next : FirstSlabOfNextTask());
      MultiplyBy(slab, ends_sums);
      slab = next;
    }
  }

 private:
  bool has_transposed_weights() const { return job_.args.weights.transpose; }
  int64_t calls() const { return CeilDiv(block_.rows, kSlabRows); }

  int64_t OutputOf(int64_t column) const {
    return Min(column * job_.column_panels * kTileSide, job_.outputs);
  }

  // The slab that starts at this input and this output, and stops at output `end` or before.
  Slab SlabAt(const RowBlock& block, int64_t input, int64_t output, int64_t end) const {
    const int64_t stride = job_.weights_stride;
    const int64_t at = has_transposed_weights() ? output * stride + input : input * stride + output;
    return {input, Min(PanelJob::kSlabSide, block.inputs - input), output,
            Min(PanelJob::kSlabSide, end - output),
            job_.args.weights.values.as<const float>() + block.weights + at};
  }

  // That is the task which this worker will probably take.
  Slab FirstSlabOfNextTask() const {
    if (index_ + 1 == job_.tasks.size()) return {};
    const RowTasks::Task task = job_.tasks[index_ + 1];
    return SlabAt(job_.blocks[task.block], 0, OutputOf(task.begin), OutputOf(task.end));
  }

  // Spreads the lines of the next slab evenly over the steps of this one.
  void PlanPrefetching(const Slab& slab, const Slab& next) {
    const int64_t rows = has_transposed_weights() ? next.outputs : next.inputs;
    const int64_t columns = has_transposed_weights() ? next.inputs : next.outputs;
    const int64_t steps = calls() * CeilDiv(slab.outputs, kSlabColumns) * (slab.inputs / kStep);
    ahead_ = RowPrefetcher(next.weights, rows, columns, job_.weights_stride);
    ahead_lines_ = CeilDiv(rows * CeilDiv(columns, kTileSide), Max<int64_t>(steps, 1));
  }

  void MultiplyBy(const Slab& slab, bool ends_sums) {
    is_staged_ = has_transposed_weights();
    if (is_staged_) StageTransposed(slab);
    for (int64_t call = 0, row = 0; call < calls(); ++call) {
      // The rows are spread evenly, since a call with few takes nearly as long as a full one.
      const int rows = block_.rows / calls() + (call < block_.rows % calls() ? 1 : 0);
      // The rows of a wide matrix may compete for the same sets of the cache, unless staged.
      if (!is_staged_ && calls() >= kCallsToStage) {
        WithRows<kSlabRows, true>(rows, row, slab);
        is_staged_ = true;
      } else {
        WithRows<kSlabRows, false>(rows, row, slab);
      }
      if (ends_sums) Activate(row, rows, slab);
      row += rows;
    }
  }

  // A staged slab is [strips of kSlabColumns outputs, inputs padded to whole tiles, kSlabColumns].
  float* Staged(const Slab& slab, int64_t column) const {
    const int64_t within = column % kSlabColumns;
    return staged_ + (column - within) * RoundUp(slab.inputs, kTileSide) + within;
  }

  TFBS_LOOP void StageTransposed(const Slab& slab) const {
    const int64_t stride = job_.weights_stride;
    for (int64_t column = 0; column < slab.outputs; column += kLanes) {
      float* to = Staged(slab, column);
      for (int64_t input = 0; input < slab.inputs; input += kLanes) {
        const float* const from = slab.weights + column * stride + input;
        const int count = Lanes(slab.inputs - input);
        Vec square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i) {
          square[i] = column + i < slab.outputs ? Load(from + i * stride, count) : Vec{};
        }
        Transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i, to += kSlabColumns) Store(to, square[i]);
      }
    }
  }

  int64_t ResultIndex(int64_t row, int64_t output) const {
    return (block_.first_row + row) * job_.outputs + output;
  }

  // The sums are made in the preactivation if the caller wants that, and otherwise in y.
  float* Sums() const {
    return (job_.args.preactivation ? job_.args.preactivation : job_.args.y).as<float>();
  }

  TFBS_LOOP void Activate(int64_t first_row, int rows, const Slab& slab) const {
    const MatmulArgs& args = job_.args;
    if (args.activation == Activation::kNone && !args.preactivation) return;
    WithActivation(args.activation, [&](auto activate) {
      for (int64_t row = first_row; row < first_row + rows; ++row) {
        const float* const z = Sums() + ResultIndex(row, slab.first_output);
        float* const y = args.y.as<float>() + ResultIndex(row, slab.first_output);
        ForVectors(slab.outputs,
                   [=](int64_t i, auto n) { Store(y + i, activate(Load(z + i, n)), n); });
      }
    });
  }

  // Turns the number of rows into a constant, and runs the microkernel across the slab.
  template <int kRows, bool kIsStaging>
  void WithRows(int rows, int64_t row, const Slab& slab) {
    if constexpr (kRows > 1 && !kIsStaging) {
      if (rows < kRows) return WithRows<kRows - 1, false>(rows, row, slab);
    }
    for (int64_t column = 0; column < slab.outputs; column += kSlabColumns) {
      const int64_t left = slab.outputs - column;
      const int vectors = Min<int64_t>(CeilDiv(left, kLanes), kSlabVectors);
      const int last = Lanes(left - (vectors - 1) * kLanes);
      if (vectors == 4) Multiply<kRows, 4, kIsStaging>(row, slab, column, last);
      if (vectors == 3) Multiply<kRows, 3, kIsStaging>(row, slab, column, last);
      if (vectors == 2) Multiply<kRows, 2, kIsStaging>(row, slab, column, last);
      if (vectors == 1) Multiply<kRows, 1, kIsStaging>(row, slab, column, last);
    }
  }

  // The microkernel: kRows rows of kVectors vectors, from the slab's `column` on. The last vector
  // has `last` lanes. With kIsStaging it also copies the weights that it reads.
  template <int kRows, int kVectors, bool kIsStaging>
  TFBS_LOOP void Multiply(int64_t first_row, const Slab& slab, int64_t column, int last) {
    const auto load = [last](const float* from, int v) {
      return v + 1 < kVectors ? Load(from + v * kLanes) : Load(from + v * kLanes, last);
    };
    const int64_t row_step = kTransposedX ? 1 : job_.x_stride;
    const int64_t input_step = kTransposedX ? job_.x_stride : 1;
    const int64_t stride = job_.outputs, output = slab.first_output + column;
    float* const y = Sums() + ResultIndex(first_row, output);
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) {
      PrefetchToWrite(y + i / kVectors * stride + i % kVectors * kLanes, 0);
    }
    const float* x = job_.args.x.as<const float>() + block_.x + first_row * row_step +
                     slab.first_input * input_step;
    float* staged = Staged(slab, column);
    const float* weights = is_staged_ ? staged : slab.weights + column;
    const int64_t weights_step = is_staged_ ? kSlabColumns : job_.weights_stride;
    Vec sums[kRows][kVectors] = {};
    const auto add_input = [&] {
      Vec w[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        w[v] = load(weights, v);
        if (kIsStaging) Store(staged + v * kLanes, w[v]);
      }
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) {
        const Vec in = Splat(x[row * row_step]);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) sums[row][v] = Fma(in, w[v], sums[row][v]);
      }
      x += input_step, weights += weights_step, staged += kSlabColumns;
      asm("" : "+r"(weights));  // or each input's offset would take a register
    };
    RowPrefetcher ahead = ahead_;  // a copy, which can stay in registers
    int64_t left = slab.inputs;
    for (; left >= kStep; left -= kStep) {
      ahead.Fetch(ahead_lines_);
      if (column == 0) PrefetchNextRows(x, job_.x_stride);
#pragma GCC unroll 8
      for (int i = 0; i < kStep; ++i) add_input();
    }
    for (; left > 0; --left) add_input();
    ahead_ = ahead;
    // The first slab adds the bias, and each later one the sums so far.
    const bool begins_sums = slab.first_input == 0;
    const float* const bias = job_.args.bias.as<const float>();
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) {
      const int row = i / kVectors, v = i % kVectors;
      Vec sum = sums[row][v];
      if (!begins_sums) sum += load(y + row * stride, v);
      if (begins_sums && bias) sum += load(bias + block_.bias + output, v);
      float* const to = y + row * stride + v * kLanes;
      v + 1 < kVectors ? Store(to, sum) : Store(to, sum, last);
    }
  }

  // Fetches what later rows need of x for one step.
  TFBS_INLINE static void PrefetchNextRows(const float* x, int64_t stride) {
    const int64_t bytes = kTransposedX ? kCacheLineBytes : kSlabRows * stride * sizeof(float);
#pragma GCC unroll 8
    for (int i = 0; i < (kTransposedX ? kStep : kSlabRows); ++i) Prefetch(x + i * stride, bytes);
  }

  const PanelJob& job_;
  const int64_t index_;
  const RowBlock& block_;
  float* const staged_;
  bool is_staged_;  // whether `staged_` holds the slab that is being multiplied by
  RowPrefetcher ahead_;
  int ahead_lines_;  // in each step
};

void SlabProduct([[maybe_unused]] const PanelJob& job, [[maybe_unused]] int64_t task,
                 [[maybe_unused]] int worker) {
#if TFBS_LANES == 16
  job.x_transposed ? SlabTask<true>(job, task, worker).Run()
                   : SlabTask<false>(job, task, worker).Run();
#endif
}

constexpr PanelKernel SlabKernel() {
  // No x is packed, so that takes no words.
  constexpr int kXWords = 0, kXTiles = 1, kMostBlockRows = 240;
  return {SlabProduct,  nullptr, kSlabRows, kSlabRows,
          kSlabVectors, kXWords, kXTiles,   kMostBlockRows};
}

}  // namespace

const PanelKernel kSlabs = SlabKernel();

}  // namespace tfbs::cpu::TFBS_ISA
