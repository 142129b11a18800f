// Prints, for each fragment layout, how many places were compared with CuTe's and how many differ.
#include "tests/emulator/simt/fragments.h"

#include <cstdio>
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

namespace {

// `ours` gives the index, in CuTe's order, of what a lane holds.
template <class Layout, class Ours>
void Compare(const char* name, Layout layout, Ours ours) {
  int wrong = 0;
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < cute::size<1>(layout); ++value) {
      wrong += layout(lane, value) != ours(lane, value);
    }
  }
  std::printf("%s %d %d\n", name, int{cute::size(layout)}, wrong);
}

// CuTe counts down the columns of A and C, and along the rows of B.
template <class Instruction, int kPack>
void CompareMma() {
  using Traits = cute::MMA_Traits<Instruction>;
  Compare("a", typename Traits::ALayout{}, [](int lane, int value) {
    const simt::Place at = simt::PlaceInA<kPack>(lane, value);
    return at.row + 16 * at.column;
  });
  Compare("b", typename Traits::BLayout{}, [](int lane, int value) {
    const simt::Place at = simt::PlaceInB<kPack>(lane, value);
    return at.column + 8 * at.row;
  });
  Compare("c", typename Traits::CLayout{}, [](int lane, int value) {
    const simt::Place at = simt::PlaceInC(lane, value);
    return at.row + 16 * at.column;
  });
}

// A copy's layouts count bits: those that each lane points at, and those that it receives.
template <class Instruction>
void CompareLoad(bool transpose) {
  using Traits = cute::Copy_Traits<Instruction>;
  Compare("ldmatrix", typename Traits::DstLayout{}, [&](int lane, int bit) {
    const simt::Place at = simt::PlaceInMatrices(transpose, lane, bit / 16);
    return typename Traits::SrcLayout{}(at.row, 16 * at.column + bit % 16);
  });
}

}  // namespace

int main() {
  CompareMma<cute::SM80_16x8x16_F32F16F16F32_TN, 2>();
  CompareMma<cute::SM80_16x8x16_F32BF16BF16F32_TN, 2>();
  CompareMma<cute::SM80_16x8x8_F32TF32TF32F32_TN, 1>();
  CompareMma<cute::SM80_16x8x16_S32S8S8S32_TN, 4>();
  CompareLoad<cute::SM75_U32x4_LDSM_N>(false);
  CompareLoad<cute::SM75_U16x8_LDSM_T>(true);
}
