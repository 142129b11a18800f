// Block layouts and channel groups in one form, for the kernels that take either. A strip is up to
// 32 outputs, and a piece is a small dense matrix of weights from up to 32 inputs to one strip.
#ifndef TFBS_CPU_KERNELS_STRIPS_H_
#define TFBS_CPU_KERNELS_STRIPS_H_

#include "core/types.h"

namespace tfbs::cpu {

// Some indices: those in `list`, or without one those from `first` on.
struct Indices {
  int64_t first, count;
  const int64_t* list;

  TFBS_INLINE int64_t operator[](int64_t i) const { return list ? list[i] : first + i; }
};

// A matrix within an array. Element (row, j) is at offset + row * row_step + lanes[j] * lane_step.
struct MatrixView {
  int64_t offset, rows, row_step;
  Indices lanes;
  int64_t lane_step;
};

// Every output is in one strip, and every weight within the matrix is in one piece.
struct Strips {
  // The most outputs of a strip, and inputs of a piece.
  static constexpr int64_t kSide = 32;

  struct Strip {
    Indices outputs;     // ascending
    int64_t begin, end;  // its pieces
  };
  struct Piece {
    int64_t strip;
    Indices inputs;
    MatrixView weights;  // [inputs, outputs], of the first tap
  };

  int64_t inputs, outputs;
  int64_t tap_weights;  // from one tap of the filters to the next
  int64_t widest;       // of the strips
  bool overhangs;       // some weights are in no piece
  int64_t num_strips, num_pieces;
  const Strip* strips;
  const Piece* pieces;
};

}  // namespace tfbs::cpu

#endif  // TFBS_CPU_KERNELS_STRIPS_H_
