// Runs the cell of a recurrence (core/recurrence_args.h) on some units of one example.
#include "cpu/kernels/build.h"
#include "cpu/kernels/instruction.h"

namespace tfbs::cpu::TFBS_ISA {

TFBS_LOOP void Cell(const RecurrenceStep& step, int64_t task, int) {
  const RecurrenceArgs& args = step.args;
  const int64_t parts = CeilDiv(args.units, kCellUnits), example = task / parts;
  const int64_t unit = task % parts * kCellUnits,
                units = Min<int64_t>(kCellUnits, args.units - unit);
  alignas(Vec) float computed[Instruction::kMost][kCellUnits];
  const float* values[Instruction::kMost];
  for (int i = 0; i < args.instructions; ++i) {
    const Instruction& each = args.cell[i];
    if (each.reads()) {
      const CellValue value = step.Read(each);
      values[i] = value.data + example * value.stride + unit;
    } else if (each.kind == Instruction::Kind::kSelect) {
      values[i] = values[args.mask[step.index * args.batch + example] ? each.first : each.second];
    } else {
      RunInstruction(each.kind, values[each.first], values[each.second], units, computed[i]);
      values[i] = computed[i];
    }
  }
  for (int64_t result = 0; result < step.results(); ++result) {
    const float* const from = values[args.results[result]];
    float* const to = step.Result(result) + example * args.units + unit;
    ForVectors(units, [=](int64_t i, auto n) { Store(to + i, Load(from + i, n), n); });
  }
}

}  // namespace tfbs::cpu::TFBS_ISA
