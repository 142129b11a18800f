// Runs an elementwise program (core/elementwise_args.h). Each instruction goes over one piece of
// the tensors before the next does, so the values between them stay in L1.
#include "cpu/kernels/build.h"
#include "cpu/kernels/instruction.h"

namespace tfbs::cpu::TFBS_ISA {
namespace {

// Some whole rows of y, or some channels of one.
struct ElementwisePiece {
  int64_t row, rows, column, columns;
};

// Copies `count` elements as float32.
TFBS_INLINE void CopyAsFloats(Input from, int64_t start, int64_t count, float* to) {
  WithType(from.dtype, [=](auto type) {
    const auto* x = from.as<const decltype(type)>() + start;
    ForVectors(count, [=](int64_t i, auto n) { Store(to + i, Load(x + i, n), n); });
  });
}

// Gives an operand's values for a piece: in place, or else in `room`. If that holds one row of the
// operand many times, `repeated` is its number, and the next piece may find it there.
TFBS_LOOP const float* ReadPiece(const ElementwiseArgs::Operand& x, bool swaps, int64_t channels,
                                 const ElementwisePiece& piece, float* room, int64_t& repeated) {
  const bool is_plain = x.repeats == 1 && piece.row + piece.rows <= x.rows;
  int64_t row = is_plain ? piece.row : x.RowFor(piece.row);
  if (!swaps && (is_plain || piece.rows == 1)) {
    const int64_t start = row * channels + piece.column;
    if (x.values.dtype == DType::kFloat32) return x.values.as<const float>() + start;
    CopyAsFloats(x.values, start, piece.rows * piece.columns, room);
    repeated = -1;
    return room;
  }
  int64_t left = x.repeats - piece.row % x.repeats;  // that this row serves
  if (left >= piece.rows && repeated == row) return room;
  repeated = left >= piece.rows ? row : -1;
  const int64_t half = swaps ? channels / 2 : 0;
  for (float* to = room; to != room + piece.rows * channels; to += channels) {
    CopyAsFloats(x.values, row * channels + half, channels - half, to);
    CopyAsFloats(x.values, row * channels, half, to + channels - half);
    if (--left > 0) continue;
    left = x.repeats;
    row = row + 1 < x.rows ? row + 1 : 0;
  }
  return room;
}

}  // namespace

TFBS_LOOP void Elementwise(const ElementwiseJob& job, int64_t task, int worker) {
  using Kind = Instruction::Kind;
  constexpr int64_t kMostPiece = ElementwiseJob::kMostPiece;
  const ElementwiseArgs& args = job.args;
  const int64_t channels = args.channels, slices = CeilDiv(channels, kMostPiece);
  const int64_t begin = job.pieces * task / job.tasks, end = job.pieces * (task + 1) / job.tasks;
  const float* values[Instruction::kMost];
  int64_t repeated[Instruction::kMost];
  for (int i = 0; i < args.instructions; ++i) repeated[i] = -1;
  ElementwisePiece piece{begin / slices * job.piece_rows, 0, begin % slices * kMostPiece, 0};
  for (int64_t index = begin; index < end; ++index, piece.column += kMostPiece) {
    if (piece.column >= channels) piece.row += job.piece_rows, piece.column = 0;
    piece.rows = Min(job.piece_rows, args.rows - piece.row);
    piece.columns = Min(kMostPiece, channels - piece.column);
    const int64_t start = piece.row * channels + piece.column, size = piece.rows * piece.columns;
    float* room = job.values.of(worker);
    for (int i = 0; i < args.instructions; ++i, room += kMostPiece) {
      const Instruction& each = args.program[i];
      if (each.kind == Kind::kConstant) {
        const Input row{args.constants + each.first * channels, DType::kFloat32};
        values[i] = ReadPiece({row, 1, args.rows}, false, channels, piece, room, repeated[i]);
      } else if (each.reads()) {
        const bool swaps = each.kind == Kind::kSwappedInput;
        values[i] = ReadPiece(args.x[each.first], swaps, channels, piece, room, repeated[i]);
      } else {
        const bool gives_y = i + 1 == args.instructions && args.y.dtype == DType::kFloat32;
        float* const result = gives_y ? args.y.as<float>() + start : room;
        RunInstruction(each.kind, values[each.first], values[each.second], size, result);
        values[i] = result;
      }
    }
    if (args.y.dtype == DType::kFloat32) continue;
    const float* const y = values[args.instructions - 1];
    ForVectors(size, [&](int64_t i, auto n) { Store(args.y, start + i, Load(y + i, n), n); });
  }
}

}  // namespace tfbs::cpu::TFBS_ISA
