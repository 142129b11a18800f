// From a tile's rows, columns and depth to images, channels and weights.
#ifndef TFBS_CUDA_KERNELS_INDEXING_CUH_
#define TFBS_CUDA_KERNELS_INDEXING_CUH_

#include "cuda/kernels/product.h"
#include "cuda/kernels/ptx.cuh"

namespace tfbs::cuda {

// Source coordinates, or a tap's shift of them, with their flat position.
struct alignas(kSiteBytes) Site {
  uint32_t position;  // wraps while it is outside the image
  uint32_t at[3];
};

TFBS_DEVICE bool Inside(const Rows& rows, const Site& site, const Site& shift) {
  bool inside = true;
#pragma unroll
  for (int d = 0; d < 3; ++d) {
    inside &= site.at[d] + shift.at[d] < static_cast<uint32_t>(rows.phase.axes[d].source_size);
  }
  return inside;
}

struct Tap {
  Site shift;
  int index;  // in the filter

  TFBS_DEVICE Tap(const Rows& rows, int tap) : shift{}, index(0) {
    const int t2 = rows.taps[2].Split(tap), t1 = rows.taps[1].Split(tap), t[3] = {tap, t1, t2};
#pragma unroll
    for (int d = 0; d < 3; ++d) {
      const PhaseAxis& axis = rows.phase.axes[d];
      shift.at[d] = t[d] * axis.dilation;
      shift.position = shift.position * axis.source_size + shift.at[d];
      index = index * axis.filter_size + axis.first_tap + t[d] * axis.tap_step;
    }
  }
};

// A run of rows. Images are counted from the run's first, which keeps the arithmetic in 32 bits.
struct RowRun {
  struct Row {
    int image, result_position;
    Site site;  // its position is within the image
  };

  const Rows& rows;
  int64_t first, first_image;
  int first_position, size;

  TFBS_DEVICE RowRun(const Rows& rows, int64_t first, int64_t most)
      : rows(rows),
        first(first),
        first_image(first / rows.image_positions.value),
        first_position(first % rows.image_positions.value),
        size(min(most, rows.count - first)) {}

  TFBS_DEVICE Row operator[](int index) const {
    Row row{first_position + index, 0, {}};
    int rest = rows.image_positions.Split(row.image);
    const int i2 = rows.positions[2].Split(rest), i1 = rows.positions[1].Split(rest);
    const int i[3] = {rest, i1, i2};
#pragma unroll
    for (int d = 0; d < 3; ++d) {
      const PhaseAxis& axis = rows.phase.axes[d];
      row.site.at[d] = axis.origin + i[d] * axis.stride;
      row.site.position = row.site.position * axis.source_size + row.site.at[d];
      row.result_position = row.result_position * axis.result_size + axis.first + i[d] * axis.step;
    }
    return row;
  }

  // A row's site with its position counted from the run's first image; past the end it is outside.
  TFBS_DEVICE Site FlatSite(int index) const {
    Row row = (*this)[index];
    row.site.position += static_cast<uint32_t>(row.image) * rows.source_positions;
    if (index >= size) row.site.at[0] = 0x80000000;
    return row.site;
  }

  // The index of channel 0 at a position of an image of `positions` by `channels`.
  TFBS_DEVICE int64_t Index(int image, int64_t position, int positions, int channels) const {
    const int64_t start = (first_image + image) * positions;
    return rows.channels_first ? start * channels + position : (start + position) * channels;
  }
};

// One step along a line's depth, which runs over its blocks, then the taps, then a block's inputs.
struct Term {
  bool exists = false;
  int tap = 0, input = 0, map = 0;
  int64_t weight = 0;  // within the tap
};

// Part of a line of blocks, and a strip of its columns.
template <bool kTaps>
struct BlockStrip {
  // The entry is read apart from its use, so that the wait for it can be hidden.
  struct Pending {
    BlockEntry entry;
    int tap, row;
  };

  const Lines& lines;
  const Rows& rows;
  int begin, depth, first_column, first_output, width;

  TFBS_DEVICE BlockStrip(const Lines& lines, const Rows& rows, const Segment& segment, int column)
      : lines(lines),
        rows(rows),
        begin(segment.begin),
        depth((segment.end - begin) * lines.in_block.value),
        first_column(column),
        first_output(segment.line * lines.out_block + column),
        width(min(lines.out_block - column, lines.outputs - first_output)) {
    if (kTaps) depth *= rows.has_taps ? rows.all_taps.value : 0;
  }

  TFBS_DEVICE Pending Request(int k) const {
    Pending pending{{0, -1}, 0, 0};
    const bool exists = k < depth;
    pending.row = lines.in_block.Split(k);
    if (kTaps) pending.tap = rows.all_taps.Split(k);
    if (exists) pending.entry = lines.entries[begin + k];
    return pending;
  }

  // The term may overhang the inputs.
  TFBS_DEVICE Term Resolve(const Pending& pending) const {
    const int height = lines.in_block.value;
    return {pending.entry.block >= 0, pending.tap, pending.entry.source * height + pending.row, 0,
            int64_t{pending.entry.block} * (height * lines.out_block) +
                (pending.row * lines.input_stride + first_column * lines.output_stride)};
  }

  TFBS_DEVICE Term operator[](int k) const { return Resolve(Request(k)); }
  TFBS_DEVICE bool Reads(const Term& term) const {
    return term.exists && term.input < lines.inputs;
  }
};

// The same for blocks or channel groups, which the gathering kernels tell apart at run time.
struct AnyStrip : BlockStrip<true> {
  int line, length;

  TFBS_DEVICE AnyStrip(const Lines& lines, const Rows& rows, const Segment& segment, int column)
      : BlockStrip(lines, rows, segment, column), line(segment.line), length(segment.end - begin) {}

  // Negative if the column has no output.
  TFBS_DEVICE int OutputAt(int column) const {
    if (lines.terms) return lines.output_ids[line * kGroupLineWidth + column];
    return column < width ? first_output + column : -1;
  }

  // The columns of a block that overhang the outputs have weights too.
  TFBS_DEVICE bool HasWeights(int column) const {
    return lines.terms ? OutputAt(column) >= 0 : first_column + column < lines.out_block;
  }

  TFBS_DEVICE Term operator[](int k) const {
    if (!lines.terms) return BlockStrip::operator[](k);
    if (k >= depth) return {};
    const GroupTerm term = lines.terms[begin + k % length];
    return {true, k / length, term.input, term.map, term.weight};
  }

  TFBS_DEVICE int64_t Weight(const Term& term, int column) const {
    return term.weight +
           (lines.terms ? lines.columns[term.map + column] : column * lines.output_stride);
  }
};

// The rows of a tile, which are all of one group. A tile past the last group has none.
struct RowTile {
  int64_t first, group = 0;
  int size;

  TFBS_DEVICE RowTile(const GroupIndex& groups, int64_t tile, int height, int64_t end) {
    first = tile * height;
    if (groups.rows) {
      for (int64_t last = groups.count; last - group > 1;) {
        const int64_t middle = (group + last) / 2;
        (groups.tiles[middle] <= tile ? group : last) = middle;
      }
      first = groups.rows[group] + (tile - groups.tiles[group]) * height;
      end = groups.rows[min(group + 1, groups.count)];
    }
    size = min(int64_t{height}, end - first);
  }
};

// A product's block takes a strip of a segment, for a run of rows. Rows change slowest, so that the
// blocks that run together find x in L2.
template <class Shape>
struct ProductWork {
  Segment segment;
  int column;
  RowTile rows;

  TFBS_DEVICE explicit ProductWork(const ProductParameters& p)
      : ProductWork(p, CeilDiv(p.lines.out_block, Shape::kN)) {}

 private:
  TFBS_DEVICE ProductWork(const ProductParameters& p, unsigned strips)
      : segment(p.segments[blockIdx.x / strips % p.num_segments]),
        column(blockIdx.x % strips * Shape::kN),
        rows(p.groups, blockIdx.x / strips / p.num_segments, Shape::kM, p.rows.count) {}
};

// A sampled product's block takes Shape::kM terms and a strip of one line, for one part of the
// rows. Line i's tiles are numbered from floor(terms before it / kM) + i, which needs no table.
template <class Shape>
struct SampledWork {
  Segment segment;
  int column, first_term;
  int64_t part, first_row, rows;

  TFBS_DEVICE explicit SampledWork(const SampledParameters& p) {
    const unsigned strips = CeilDiv(p.lines.out_block, Shape::kN), item = blockIdx.x / strips;
    const int64_t tile = item % static_cast<unsigned>(p.tiles);
    const int64_t unit = int64_t{p.lines.in_block.value} * p.rows.all_taps.value;
    const auto first_tile = [&](int line) {
      return p.lines.starts[line] * unit / Shape::kM + line;
    };
    int line = 0;
    for (int end = p.lines.count; end - line > 1;) {
      const int middle = (line + end) / 2;
      (first_tile(middle) <= tile ? line : end) = middle;
    }
    segment = {line, p.lines.starts[line], p.lines.starts[line + 1], -1};
    column = blockIdx.x % strips * Shape::kN;
    first_term = (tile - first_tile(line)) * Shape::kM;
    part = item / static_cast<unsigned>(p.tiles);
    first_row = p.groups.rows ? p.groups.rows[part] : part * p.rows_per_part;
    rows = p.groups.rows ? p.groups.rows[part + 1] - first_row : p.rows_per_part;
  }
};

}  // namespace tfbs::cuda

#endif  // TFBS_CUDA_KERNELS_INDEXING_CUH_
