// Which element of a matrix each lane holds, for the warp-wide matrix instructions. `value` counts
// through a lane's registers, the low half first; `kPack` is the elements in a register.
#ifndef TFBS_TESTS_EMULATOR_SIMT_FRAGMENTS_H_
#define TFBS_TESTS_EMULATOR_SIMT_FRAGMENTS_H_

namespace simt {

struct Place {
  int row, column;
};

// mma's A, [16, 8 * kPack].
template <int kPack>
constexpr Place PlaceInA(int lane, int value) {
  const int word = value / kPack;
  return {lane / 4 + word % 2 * 8, (lane % 4 + word / 2 * 4) * kPack + value % kPack};
}

// mma's B, [8 * kPack, 8].
template <int kPack>
constexpr Place PlaceInB(int lane, int value) {
  return {(lane % 4 + value / kPack * 4) * kPack + value % kPack, lane / 4};
}

// mma's C, [16, 8].
constexpr Place PlaceInC(int lane, int value) {
  return {lane / 4 + value / 2 * 8, lane % 4 * 2 + value % 2};
}

// ldmatrix.x4's source, [32, 8] of 16 bits, where row i is at the address that lane i gives.
constexpr Place PlaceInMatrices(bool transpose, int lane, int value) {
  const int major = lane / 4, minor = lane % 4 * 2 + value % 2;
  return {value / 2 * 8 + (transpose ? minor : major), transpose ? major : minor};
}

}  // namespace simt

#endif  // TFBS_TESTS_EMULATOR_SIMT_FRAGMENTS_H_
