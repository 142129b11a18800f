// Runs an elementwise program (core/elementwise_args.h). Each instruction goes over one piece of
// the images before the next does, so the values between them stay in L1.
#include "cpu/kernels/build.h"
#include "cpu/kernels/instruction.h"

namespace tfbs::cpu::TFBS_ISA {
namespace {

// Copies `count` elements as float32.
TFBS_INLINE void Widen(Input from, int64_t start, int64_t count, float* to) {
  WithType(from.dtype, [=](auto type) {
    const auto* x = from.as<const decltype(type)>() + start;
    ForVectors(count, [=](int64_t i, auto n) { Store(to + i, Load(x + i, n), n); });
  });
}

// Gives `count` elements as float32: in place, or else in `room`.
TFBS_INLINE const float* AsFloats(Input from, int64_t start, int64_t count, float* room) {
  if (from.dtype == DType::kFloat32) return from.as<const float>() + start;
  Widen(from, start, count, room);
  return room;
}

}  // namespace

TFBS_LOOP void Elementwise(const ElementwiseJob& job, int64_t task, int worker) {
  using Kind = Instruction::Kind;
  const ElementwiseArgs& args = job.args;
  const int64_t channels = args.channels, pieces = job.runs * job.run_pieces;
  const int64_t begin = pieces * task / job.tasks, end = pieces * (task + 1) / job.tasks;
  const bool repeats = job.piece > channels;
  const float* values[Instruction::kMost];
  int64_t run = begin / job.run_pieces, column = begin % job.run_pieces * job.piece;
  for (int64_t index = begin; index < end; ++index, column += job.piece) {
    if (column >= job.run_size) ++run, column = 0;
    const int64_t start = run * job.run_size + column;
    const int64_t count = Min(job.piece, job.run_size - column);
    float* room = job.values.of(worker);
    for (int i = 0; i < args.instructions; ++i, room += ElementwiseJob::kMostPiece) {
      const Instruction& each = args.program[i];
      if (each.kind == Kind::kInput) {
        values[i] = AsFloats(args.x[each.first], start, count, room);
      } else if (each.reads()) {
        const bool is_constant = each.kind == Kind::kConstant;
        // The channels, repeated to fill a piece, last until the task or the image ends.
        if (repeats && index > begin && (is_constant || column > 0)) continue;
        const Input from = is_constant ? Input{args.constants, DType::kFloat32} : args.vectors;
        const int64_t image = start / (args.positions * channels);
        const int64_t first =
            (is_constant ? each.first : each.first * args.batch + image) * channels;
        values[i] = repeats ? room : AsFloats(from, first + column, count, room);
        for (int64_t at = 0; repeats && at < job.piece; at += channels) {
          Widen(from, first, channels, room + at);
        }
      } else {
        const bool gives_y = i + 1 == args.instructions && args.y.dtype == DType::kFloat32;
        float* const result = gives_y ? args.y.as<float>() + start : room;
        RunInstruction(each.kind, values[each.first], values[each.second], count, result);
        values[i] = result;
      }
    }
    if (args.y.dtype == DType::kFloat32) continue;
    const float* const y = values[args.instructions - 1];
    ForVectors(count, [&](int64_t i, auto n) { Store(args.y, start + i, Load(y + i, n), n); });
  }
}

}  // namespace tfbs::cpu::TFBS_ISA
