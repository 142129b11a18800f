// The plan of a BlockLayout value: its saved encoding, and the tables that kernels walk.
#ifndef TFBS_CORE_LAYOUT_PLAN_H_
#define TFBS_CORE_LAYOUT_PLAN_H_

#include <string_view>
#include <vector>

#include "core/entries.h"
#include "core/plan.h"
#include "core/tensor.h"

namespace tfbs {

// The blocks of a layout as one product walks them. A line is the blocks that add into one run of
// `out_block` outputs: a block column of W, or a block row when W is transposed.
struct BlockLines {
  using Entry = BlockEntry;

  int32_t inputs, outputs;
  int32_t in_block, out_block;
  std::vector<int32_t> starts;  // line i is entries[starts[i]] to entries[starts[i + 1]]
  std::vector<Entry> entries;   // by ascending source within a line
  std::vector<int32_t> order;   // all lines, the longest first

  int32_t size() const { return static_cast<int32_t>(order.size()); }
  int32_t length(int32_t line) const { return starts[line + 1] - starts[line]; }
};

// A checked block layout. Its attribute is little-endian int32 words:
//   kMagic, kVersion, inputs, outputs, block rows, block columns, number of blocks,
//   then the CSR form of the mask: ceil(inputs / block rows) + 1 row starts, and the column of
//   each block, ascending within a row. The weights hold the blocks in that order, unless a last
//   list gives each block's index in them.
class LayoutPlan : public Plan {
 public:
  static constexpr int32_t kMagic = 0x594C5342;  // "BSLY"
  static constexpr int32_t kVersion = 1;
  // These keep feature indices, and offsets within a block, inside int32.
  static constexpr int32_t kMaxFeatures = 1 << 30;
  static constexpr int32_t kMaxBlockElements = 1 << 30;
  static constexpr int32_t kMaxLines = 1 << 24;
  static constexpr int32_t kMaxBlocks = 1 << 28;

  Status Decode(std::string_view encoded);
  size_t bytes() const override;

  const BlockLines& lines(bool transpose) const { return transpose ? rows_ : columns_; }
  int32_t inputs() const { return columns_.inputs; }
  int32_t outputs() const { return columns_.outputs; }
  int32_t block_rows() const { return columns_.in_block; }
  int32_t block_columns() const { return columns_.out_block; }
  int32_t num_blocks() const { return static_cast<int32_t>(columns_.entries.size()); }
  Shape weight_shape() const { return {num_blocks(), block_rows(), block_columns()}; }

 private:
  BlockLines columns_, rows_;
};

}  // namespace tfbs

#endif  // TFBS_CORE_LAYOUT_PLAN_H_
