// Hopper's wgmma on 16-bit factors. Each of a warpgroup's four warps computes its own 16 rows.
#include "tests/emulator/ptx/fragments.h"
#include "tests/emulator/ptx/instruction_set.h"

namespace ptx {
namespace {

constexpr int kWgmmaDepth = 16;

// A factor in shared memory, as its descriptor gives it. It is made of atoms of 8 lines of 128
// bytes, within which the 16-byte chunks of line i are permuted by an exclusive or with i.
class Described {
 public:
  Described(Warp& warp, Operand operand) : warp_(warp) {
    const uint64_t descriptor = warp.Read<uint64_t>(operand, 0);
    const auto differs = [&](int lane) { return warp.Read<uint64_t>(operand, lane) != descriptor; };
    if (LanesWhere(differs)) throw Fault(0, "the lanes have different descriptors");
    if (descriptor >> 46 != uint64_t{1} << 16) {
      throw Fault(0, "the interpreter has only the 128-byte swizzle, without a base offset");
    }
    const auto field = [&](int first_bit) { return (descriptor >> first_bit & 0x3FFF) * 16; };
    start_ = field(0), leading_offset_ = field(16), stride_offset_ = field(32);
  }

  // The 8 elements of a line that start at `column`.
  template <class Format>
  std::array<float, 8> Chunk(int line, int column) const {
    const uint32_t plain = start_ + line / 8 * stride_offset_ + line % 8 * 128 +
                           column / 64 * leading_offset_ + column % 64 * 2;
    const uint32_t offset = (plain ^ (plain >> 7 & 7) << 4) - kSharedBase;
    Block& block = *warp_.block;
    if (uint64_t{offset} + 16 > block.launch.shared_bytes) {
      throw Fault(0, "a descriptor reaches outside shared memory");
    }
    block.proxy.Read(warp_.index, offset);
    uint16_t bits[8];
    std::memcpy(bits, block.shared.data() + offset, sizeof(bits));
    std::array<float, 8> values;
    for (int i = 0; i < 8; ++i) values[i] = Format::Unpack(bits[i], 0);
    return values;
  }

 private:
  Warp& warp_;
  uint32_t start_, leading_offset_, stride_offset_;
};

// A line of A is one of its rows.
template <class Format>
auto ReadDescribedA(const Described& source, int first_row) {
  Matrix<float, 16, kWgmmaDepth> a;
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < kWgmmaDepth; k += 8) {
      std::memcpy(&a.at[row][k], source.Chunk<Format>(first_row + row, k).data(), 32);
    }
  }
  return a;
}

// A line of B is one of its columns, or if it is transposed one of its rows.
template <class Format>
auto ReadDescribedB(const Described& source, int first_column, bool is_transposed) {
  Matrix<float, kWgmmaDepth, 8> b;
  if (is_transposed) {
    for (int k = 0; k < kWgmmaDepth; ++k) {
      std::memcpy(b.at[k], source.Chunk<Format>(k, first_column).data(), 32);
    }
    return b;
  }
  for (int column = 0; column < 8; ++column) {
    for (int k = 0; k < kWgmmaDepth; k += 8) {
      const std::array<float, 8> chunk = source.Chunk<Format>(first_column + column, k);
      for (int i = 0; i < 8; ++i) b.at[k + i][column] = chunk[i];
    }
  }
  return b;
}

// The operands are the sums, A as four registers or a descriptor, B's descriptor, whether to add to
// the sums, the signs of A and B, whether a described A is transposed, and whether B is.
template <class Format, int kColumns, bool kAIsInRegisters>
void Wgmma(Warp& warp, const Instruction& instruction) {
  const Operand *sums = instruction.operands.data(), *a = sums + kColumns / 2;
  const Operand* b = a + (kAIsInRegisters ? 4 : 1);
  const auto option = [&](int index) { return warp.Read<int>(b[1 + index], 0); };
  if (option(1) != 1 || option(2) != 1 || (!kAIsInRegisters && option(3))) {
    throw Fault(0, "the interpreter has no negated factors, and no transposed A");
  }
  if (warp.block->launch.threads < 4u * kWarp * (warp.index / 4 + 1)) {
    throw Fault(0, "wgmma needs a whole warpgroup");
  }
  for (const Operand* used = sums; used < (kAIsInRegisters ? b : a); ++used) {
    warp.wgmma.UseInWgmma(*used);
  }
  const bool adds = option(0), b_is_transposed = warp.Read<bool>(instruction.operands.back(), 0);
  const auto left = kAIsInRegisters
                        ? ReadA<Format, 16, kWgmmaDepth>(warp, a)
                        : ReadDescribedA<Format>(Described(warp, *a), warp.index % 4 * 16);
  const Described right(warp, *b);
  for (int column = 0; column < kColumns; column += 8, sums += 4) {
    MultiplyAccumulate(warp, sums, left, ReadDescribedB<Format>(right, column, b_is_transposed),
                       adds ? sums : nullptr);
  }
}

void FenceRegisters(Warp& warp, const Instruction&) { warp.wgmma.Fence(); }
void FenceProxy(Warp& warp, const Instruction&) { warp.block->proxy.Fence(warp.index); }
void CommitWgmmas(Warp& warp, const Instruction&) { warp.wgmma.Commit(); }

void WaitForWgmmas(Warp& warp, const Instruction& instruction) {
  warp.wgmma.Wait(warp.Read<int>(instruction.operands[0], 0));
}

template <class Format, int kColumns>
void DefineWgmma(InstructionSet& set, const std::string& types) {
  const std::string opcode =
      "wgmma.mma_async.sync.aligned.m64n" + std::to_string(kColumns) + "k16." + types;
  set.Define(opcode, kColumns / 2 + 7, {Wgmma<Format, kColumns, false>, Partners::kWholeWarp});
  set.Define(opcode, kColumns / 2 + 9, {Wgmma<Format, kColumns, true>, Partners::kWholeWarp});
}

}  // namespace

void DefineWarpgroups(InstructionSet& set) {
  DefineWgmma<Half, 64>(set, "f32.f16.f16");
  DefineWgmma<Half, 128>(set, "f32.f16.f16");
  DefineWgmma<BFloat16, 64>(set, "f32.bf16.bf16");
  DefineWgmma<BFloat16, 128>(set, "f32.bf16.bf16");
  set.Define("wgmma.fence.sync.aligned", 0, {FenceRegisters, Partners::kWholeWarp});
  set.Define("wgmma.commit_group.sync.aligned", 0, {CommitWgmmas, Partners::kWholeWarp});
  set.Define("wgmma.wait_group.sync.aligned", 1, {WaitForWgmmas, Partners::kWholeWarp});
  set.Define("fence.proxy.async{,.shared::cta}", 0, {FenceProxy});
}

}  // namespace ptx
