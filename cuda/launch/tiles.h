// The choice of tile and arithmetic for a product. It needs no GPU.
#ifndef TFBS_CUDA_LAUNCH_TILES_H_
#define TFBS_CUDA_LAUNCH_TILES_H_

#include "cuda/launch/line_tables.h"

namespace tfbs::cuda {

struct TileChoice {
  const char* shape;
  int rows, columns, threads, shared_bytes;
  const char* arithmetic = nullptr;
  bool gathers = false;

  // The kernel of a family, with room after the pipeline for sites or places.
  LaunchConfig Config(const std::string& family, int64_t blocks, bool images) const;
};

struct TileRequest {
  DType dtype;
  bool aligned;     // the operands can be copied 16 bytes at a time
  int out_block;    // the width of a line
  int64_t height;   // the rows that one line offers a tile
  int64_t repeats;  // how many such lines there are to do
};

TileChoice ChooseTile(const TileRequest& request, const Device& device, bool allow_tf32);

// Whether blocks and channels allow 16-byte copies, with positions of `most_rows` rows in 32 bits.
bool FitsWideCopies(const LineTable& lines, const Rows& rows, int64_t most_rows, DType dtype);

// A line's depth, over all taps, is counted in 32 bits.
Status CheckDepth(const LineTable& lines, int64_t taps);

}  // namespace tfbs::cuda

#endif  // TFBS_CUDA_LAUNCH_TILES_H_
