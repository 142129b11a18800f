// The matrix instructions of one warp: ldmatrix and mma.
#include "tests/emulator/ptx/fragments.h"
#include "tests/emulator/ptx/instruction_set.h"

namespace ptx {
namespace {

// Loads four 8 × 8 matrices of 16 bits. Lanes 8i to 8i + 7 point at the rows of matrix i.
template <bool kTranspose>
void LoadMatrices(Warp& warp, const Instruction& instruction) {
  const Access access = Locate(warp, instruction, instruction.operands[4], Space::kShared,
                               Direction::kLoad, 16, kEveryLane);
  for (int i = 0; i < 4; ++i) {
    uint16_t stored[8][8], held[8][8];
    for (int row = 0; row < 8; ++row) std::memcpy(stored[row], access.At(8 * i + row), 16);
    for (int row = 0; row < 8; ++row) {
      for (int column = 0; column < 8; ++column) {
        held[row][column] = kTranspose ? stored[column][row] : stored[row][column];
      }
    }
    // Each lane takes the next two elements.
    std::memcpy(warp.rows[instruction.operands[i].row].data(), held, sizeof(held));
  }
}

template <class Format, int kRows, int kDepth>
struct Mma {
  static constexpr int kSums = kRows / 4, kInB = kDepth / (4 * Format::kPack);
  static constexpr int kInA = kRows / 8 * kInB;

  static void Execute(Warp& warp, const Instruction& instruction) {
    const Operand *d = instruction.operands.data(), *a = d + kSums, *b = a + kInA, *c = b + kInB;
    MultiplyAccumulate(warp, d, ReadA<Format, kRows, kDepth>(warp, a),
                       ReadB<Format, kDepth>(warp, b), c);
  }

  static void Define(InstructionSet& set, const std::string& types) {
    const std::string shape = "m" + std::to_string(kRows) + "n8k" + std::to_string(kDepth);
    set.Define("mma.sync.aligned." + shape + ".row.col." + types, 2 * kSums + kInA + kInB,
               {Execute, Partners::kWholeWarp});
  }
};

}  // namespace

void DefineMatrices(InstructionSet& set) {
  set.Define("ldmatrix.sync.aligned.{m8n8.x4,x4.m8n8}.shared.b16", 5,
             {LoadMatrices<false>, Partners::kWholeWarp});
  set.Define("ldmatrix.sync.aligned.{m8n8.x4.trans,x4.trans.m8n8}.shared.b16", 5,
             {LoadMatrices<true>, Partners::kWholeWarp});
  Mma<Half, 16, 8>::Define(set, "f32.f16.f16.f32");
  Mma<Half, 16, 16>::Define(set, "f32.f16.f16.f32");
  Mma<BFloat16, 16, 16>::Define(set, "f32.bf16.bf16.f32");
  Mma<Tf32, 16, 8>::Define(set, "f32.tf32.tf32.f32");
  Mma<Int8, 8, 16>::Define(set, "s32.s8.s8.s32");
  Mma<Int8, 16, 16>::Define(set, "s32.s8.s8.s32");
}

}  // namespace ptx
