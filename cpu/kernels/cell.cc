// Runs the cell of a recurrence (core/recurrence_args.h) on some units of one example.
#include "cpu/kernels/activation.h"
#include "cpu/kernels/build.h"

namespace tfbs::cpu::TFBS_ISA {
namespace {

TFBS_INLINE void RunInstruction(CellInstruction::Kind kind, const float* first, const float* second,
                                int64_t units, float* result) {
  const auto apply = [=](auto function) {
    ForVectors(units, [=](int64_t i, auto n) {
      Store(result + i, function(Load(first + i, n), Load(second + i, n)));
    });
  };
  switch (kind) {
    case CellInstruction::Kind::kAdd:
      return apply([](Vec a, Vec b) { return a + b; });
    case CellInstruction::Kind::kSubtract:
      return apply([](Vec a, Vec b) { return a - b; });
    case CellInstruction::Kind::kMultiply:
      return apply([](Vec a, Vec b) { return a * b; });
    case CellInstruction::Kind::kMaximum:
      return apply([](Vec a, Vec b) { return b == b ? AtLeast(a, b) : b; });
    case CellInstruction::Kind::kMinimum:
      return apply([](Vec a, Vec b) { return b == b ? AtMost(a, b) : b; });
    case CellInstruction::Kind::kSigmoid:
      return apply([](Vec a, Vec) { return Sigmoid(a); });
    default:
      return apply([](Vec a, Vec) { return Tanh(a); });
  }
}

}  // namespace

TFBS_LOOP void Cell(const RecurrenceStep& step, int64_t task, int) {
  const RecurrenceArgs& args = step.args;
  const int64_t parts = CeilDiv(args.units, kCellUnits), example = task / parts;
  const int64_t unit = task % parts * kCellUnits,
                units = Min<int64_t>(kCellUnits, args.units - unit);
  alignas(Vec) float computed[CellInstruction::kMost][kCellUnits];
  const float* values[CellInstruction::kMost];
  for (int i = 0; i < args.instructions; ++i) {
    const CellInstruction& each = args.cell[i];
    if (each.reads()) {
      const CellValue value = step.Read(each);
      values[i] = value.data + example * value.stride + unit;
    } else if (each.kind == CellInstruction::Kind::kSelect) {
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
