// The kernel arguments of a recurrent layer over a whole sequence, in float32.
//
// Each step multiplies the first state by packed weights, and then runs the cell. A cell is a small
// elementwise program, so one op serves an LSTM, a GRU and their variants. It gives a value for
// each unit of each example. Its instructions read the step's input or its product from column
// `first` on, or the state or the constant of that number.
#ifndef TFBS_CORE_RECURRENCE_ARGS_H_
#define TFBS_CORE_RECURRENCE_ARGS_H_

#include "core/instruction.h"
#include "core/matmul_args.h"

namespace tfbs {

// `[batch, units]`, with rows that start `stride` floats apart.
struct CellValue {
  const float* data;
  int64_t stride;
};

struct RecurrenceArgs {
  MatmulArgs product;  // of one step, without its x and y
  int64_t steps, batch, units, states;
  int64_t input_width, product_width;
  const Instruction* cell;
  int64_t instructions;
  const int64_t* results;  // the instructions that give each new state, and then y
  const float* x;          // [steps, batch, input_width]
  const float* initial;    // [states, batch, units]
  const float* constants;  // [any, units]
  const bool* mask;        // optional; [steps, batch]
  float* last;             // [states, batch, units]
  float* y;                // optional; [steps, batch, units]

  TFBS_INLINE int64_t state_size() const { return batch * units; }
};

// One step of a recurrence.
struct RecurrenceStep {
  const RecurrenceArgs& args;
  int64_t index;
  float* products;  // [batch, product_width]
  // The states go to and fro between this and `args.last`, and end there.
  float* spare_states;

  TFBS_INLINE float* StatesAfter(int64_t step) const {
    return (args.steps - step) % 2 ? args.last : spare_states;
  }
  TFBS_INLINE const float* states() const { return index ? StatesAfter(index - 1) : args.initial; }

  MatmulArgs Product() const {
    MatmulArgs product = args.product;
    product.x = {states(), DType::kFloat32};
    product.y = {products, DType::kFloat32};
    return product;
  }

  // What an instruction reads.
  TFBS_INLINE CellValue Read(const Instruction& instruction) const {
    using Kind = Instruction::Kind;
    const int64_t first = instruction.first;
    if (instruction.kind == Kind::kInput) {
      return {args.x + index * args.batch * args.input_width + first, args.input_width};
    }
    if (instruction.kind == Kind::kProduct) return {products + first, args.product_width};
    if (instruction.kind == Kind::kState) return {states() + first * args.state_size(), args.units};
    return {args.constants + first * args.units, 0};
  }

  // Where each of `args.results` goes, as `[batch, units]`.
  TFBS_INLINE int64_t results() const { return args.states + (args.y ? 1 : 0); }
  TFBS_INLINE float* Result(int64_t result) const {
    return result < args.states ? StatesAfter(index) + result * args.state_size()
                                : args.y + index * args.state_size();
  }
};

}  // namespace tfbs

#endif  // TFBS_CORE_RECURRENCE_ARGS_H_
