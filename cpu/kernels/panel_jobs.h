// What the launcher tells the kernels that multiply by panels of weights.
#ifndef TFBS_CPU_KERNELS_PANEL_JOBS_H_
#define TFBS_CPU_KERNELS_PANEL_JOBS_H_

#include "core/recurrence_args.h"
#include "cpu/kernels/window_jobs.h"

namespace tfbs::cpu {

// Rows of the result that have the same weights, and whose part of x is packed together.
struct RowBlock {
  int64_t first_row, rows;
  int64_t inputs;
  int64_t x, weights, bias;  // offsets in elements; `bias` also serves the weights' scales
};

// Some rows of x that a weight format packs, for one call of its microkernel.
struct XRows {
  Input x;
  int64_t start, stride;  // in elements
  int64_t inputs;
  int count;
  bool transposed;
  // The rest is for int8.
  const float* given_scales;  // each row's scale, if x is int8 already
  float least_peak;           // a row is quantised as if its largest magnitude were at least this
  float* scales;              // gets each row's scale
  float* scratch;             // for one or two rows, as float32
};

// Where the rows of a convolution come from.
struct Patches {
  enum class Gather {
    kNothing,   // the rows are x
    kElements,  // each row is put together as float32, and then packed
    kTiles,     // each position is packed once, and each row copies its taps' tiles
  };

  Gather gather;
  ImageWindow window;
  Input gains;
  Scratch<float> rows;  // for kElements
  // For kTiles, unless x and the weights are float32. Each image is packed by `parts` tasks.
  int64_t parts;
  uint32_t* words;     // [images, positions of a half, tiles, halves, words]
  const float* peaks;  // for int8, the largest magnitude of each image
  float* scales;       // for int8, the scale of each image
};

// The least and the largest peak of some positions. The least leaves out positions of zeros.
struct PeakRange {
  float least, most;
};

// A task is one of the `parts` of an image.
struct ImagePeaksJob {
  Input x;
  int64_t positions, channels, parts;
  PeakRange* ranges;  // [images, parts]
};

// The product by panels.
struct PanelJob {
  // A chunk is some tiles of one panel, which stay in L1 while all of a block's rows meet them.
  static constexpr int kChunkBytes = 16 << 10;
  // A span is this many panels. All their first chunks are done before any second one, so that the
  // part of x which those read is still in L2.
  static constexpr int kSpan = 16;
  // The product by slabs takes this many inputs and outputs of a plain matrix at a time.
  static constexpr int64_t kSlabSide = 256;

  MatmulArgs args;
  int64_t outputs;
  // As in Panels. They are null for dense matrices, which are not packed.
  const int32_t *starts, *sources, *alike;
  // Whether float panels of one vector each use paired_sums.h, and are never joined. Those sums
  // differ in the last bits, so this depends on the layout alone, and not on how tasks are cut.
  bool panels_are_mostly_lone;
  int64_t x_stride, weights_stride;
  bool x_transposed;
  bool is_convolution;
  Input residual;  // optional; is added before the activation
  Input slopes;    // optional; of a leaky relu
  Patches patches;
  const RowBlock* blocks;
  RowTasks tasks;
  int64_t column_panels;  // how many panels make one of the columns that the tasks share out
  Scratch<uint32_t> x;
  Scratch<float> row;             // one or two rows of x, as float32 on their way to int8
  Scratch<float> x_scales;        // for int8, the scale of each row of the row block
  Scratch<float> sums;            // [kSpan, rows, kTileSide]
  Scratch<float> slab;            // where the product by slabs stages a slab
  Scratch<int64_t> packed_block;  // which row block the worker has packed
};

// The tasks of a product that reads x in place. Each is some rows, with a slice of the panels.
struct DirectTasks {
  struct Task {
    int64_t first_row, end_row, first_panel, end_panel;
    int64_t next_panel;  // the first of the next task
  };

  int64_t rows, panels, task_rows, slice_panels;

  TFBS_INLINE int64_t slices() const { return CeilDiv(panels, slice_panels); }
  TFBS_INLINE int64_t size() const { return CeilDiv(rows, task_rows) * slices(); }

  TFBS_INLINE Task operator[](int64_t task) const {
    const int64_t row = task / slices() * task_rows, panel = task % slices() * slice_panels;
    const bool is_last_slice = panel + slice_panels >= panels;
    return {row, row + task_rows < rows ? row + task_rows : rows, panel,
            is_last_slice ? panels : panel + slice_panels,
            is_last_slice ? 0 : panel + slice_panels};
  }
};

struct DirectProductJob {
  static constexpr int kMostRows = 6;  // of a microkernel

  PanelJob panels;
  DirectTasks tasks;
  // Long panels are cut into this many chunks. All of a task's rows meet one chunk before the next,
  // and their sums wait in the result.
  int64_t chunks = 1;
  const float* zeros;          // one for each channel
  Scratch<const float*> rows;  // [taps, kMostRows]: what each tap of each row reads
  // If `run_taps` is not zero, each run of that many taps counts as one tap with all their
  // channels. The kernel cuts each run into pieces of up to 16 inputs, which replace the tiles.
  int64_t run_taps, pieces;
  const int32_t* piece_sources;  // 0 to pieces - 1
};

// A convolution with few inputs. A task is one of the `pieces` of a line of outputs.
struct ShallowConvJob {
  PanelJob panels;
  int64_t pieces;
  Scratch<float> lines;  // what each run of taps reads for the piece
};

// A record's scale is this much too small, so that sums do not overflow before they meet the
// weights' scales.
inline constexpr float kRecordHeadroom = 256;

// The quantised inputs of one group, which has kTiles tiles.
template <int kTiles>
struct GroupRecord {
  uint32_t values[4 * kTiles];  // int8, in the order of the weights
  float scale;
  uint32_t correction;  // cancels what the weights' zero point adds to the group's sum
};

// The int8 convolution that reads its rows in place, from GroupRecords.
struct DirectInt8Job {
  // Those of int8_lines.h. Seven rows divide the lines of the usual images.
  static constexpr int kLineTaps = 3, kMostLineRows = 7;

  PanelJob panels;
  DirectTasks tasks;
  bool is_dense;
  bool goes_by_lines;  // whether int8_lines.h takes it
  // A window reads each position several times, so `parts` tasks first quantise all the `groups` of
  // the images. In a plain product, each task quantises its own rows.
  char* images;
  int64_t groups, parts;
  Scratch<char> own_rows;
  const void* zeros;           // the records of a position outside the image
  uint64_t per_tap;            // 2^63 over the groups of a tap, to divide by them
  Scratch<const void*> table;  // [taps, rows of a microkernel]: what each tap of each row reads
};

// A task is a slice of the channels in a band, which is some neighbouring lines of one image.
struct ExpandedDepthwiseJob {
  DirectProductJob expansion;
  ChannelwiseJob depthwise;
  int64_t bands, slices;  // of an image
  bool is_shallow;        // whether shallow_product.cc takes the expansion
  Scratch<float> expanded;
};

// A 3 x 3 convolution by Winograd's method; winograd.cc explains the words. The row blocks of
// `tasks` are runs of squares, and its columns are `panels.column_panels` panels.
struct WinogradJob {
  static constexpr int kTaps = 9, kPoints = 16;
  static constexpr int kMostTiles = 16;  // of weights that are transformed at a time
  static constexpr int kMostRows = 12;   // of a microkernel

  PanelJob panels;
  int64_t squares;  // of all images
  int64_t rows;     // the most squares of a row block, padded for the microkernel
  // The floats from one point to the next, in the three kinds of scratch.
  int64_t input_step, weight_step, sum_step;
  const float* zeros;      // one for each channel
  Scratch<float> inputs;   // [points, tiles of channels, rows, kTileSide]
  Scratch<float> weights;  // [4 points, joined panels, tiles, kTileSize]
  Scratch<float> sums;     // [points, joined panels, rows, kTileSide]
};

// A task of a recurrence's cell takes up to this many units of one example.
inline constexpr int kCellUnits = 128;

}  // namespace tfbs::cpu

#endif  // TFBS_CPU_KERNELS_PANEL_JOBS_H_
