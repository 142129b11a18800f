// Decodes and checks a block layout, and lists its blocks both by row and by column.
#include "core/layout_plan.h"

#include <algorithm>
#include <numeric>

namespace tfbs {
namespace {

void OrderLongestFirst(BlockLines& lines) {
  lines.order.resize(lines.starts.size() - 1);
  std::iota(lines.order.begin(), lines.order.end(), 0);
  std::stable_sort(lines.order.begin(), lines.order.end(),
                   [&](int32_t a, int32_t b) { return lines.length(a) > lines.length(b); });
}

bool IsPermutation(const std::vector<int32_t>& values) {
  std::vector<bool> seen(values.size());
  for (uint32_t value : values) {
    if (value >= seen.size() || seen[value]) return false;
    seen[value] = true;
  }
  return true;
}

BlockLines Transposed(const BlockLines& lines) {
  BlockLines result{lines.outputs, lines.inputs, lines.out_block, lines.in_block, {}, {}, {}};
  result.starts.assign(CeilDiv(result.outputs, result.out_block) + 1, 0);
  for (const auto& entry : lines.entries) ++result.starts[entry.source + 1];
  std::partial_sum(result.starts.begin(), result.starts.end(), result.starts.begin());
  std::vector<int32_t> next = result.starts;
  result.entries.resize(lines.entries.size());
  for (int32_t line = 0; line < lines.size(); ++line) {
    for (int32_t i = lines.starts[line]; i < lines.starts[line + 1]; ++i) {
      result.entries[next[lines.entries[i].source]++] = {line, lines.entries[i].block};
    }
  }
  OrderLongestFirst(result);
  return result;
}

}  // namespace

Status LayoutPlan::Decode(std::string_view encoded) {
  WordReader reader(encoded);
  std::vector<int32_t> header;
  TFBS_RETURN_IF_ERROR(reader.ReadHeader("layout", kMagic, kVersion, 5, header));
  const int32_t inputs = header[0], outputs = header[1];
  const int32_t block_rows = header[2], block_columns = header[3], blocks = header[4];
  TFBS_RETURN_IF_ERROR(CheckRange("the layout's inputs", inputs, 0, kMaxFeatures));
  TFBS_RETURN_IF_ERROR(CheckRange("the layout's outputs", outputs, 0, kMaxFeatures));
  TFBS_RETURN_IF_ERROR(CheckRange("the layout's block height", block_rows, 1, kMaxBlockElements));
  TFBS_RETURN_IF_ERROR(
      CheckRange("the layout's block width", block_columns, 1, kMaxBlockElements / block_rows));
  const int64_t mask_rows = CeilDiv(inputs, block_rows);
  const int64_t mask_columns = CeilDiv(outputs, block_columns);
  TFBS_RETURN_IF_ERROR(CheckRange("the layout's number of block rows", mask_rows, 0, kMaxLines));
  TFBS_RETURN_IF_ERROR(
      CheckRange("the layout's number of block columns", mask_columns, 0, kMaxLines));
  TFBS_RETURN_IF_ERROR(CheckRange("the layout's number of blocks", blocks, 0, kMaxBlocks));

  rows_ = {outputs, inputs, block_columns, block_rows, {}, {}, {}};
  std::vector<int32_t>& starts = rows_.starts;
  std::vector<int32_t> columns, places;
  if (!reader.Read(mask_rows + 1, starts) || !reader.Read(blocks, columns) ||
      (!reader.done() && !reader.Read(blocks, places)) || !reader.done()) {
    return InvalidArgument("the layout is damaged: expected ", 4 * (8 + mask_rows + blocks),
                           " bytes, got ", encoded.size());
  }
  if (starts.front() != 0 || starts.back() != blocks ||
      !std::is_sorted(starts.begin(), starts.end())) {
    return InvalidArgument("the layout is damaged: its row starts must rise from 0 to ", blocks);
  }
  if (!IsPermutation(places)) {
    return InvalidArgument("the layout is damaged: its order must name each block once");
  }
  rows_.entries.resize(blocks);
  for (int32_t row = 0; row < mask_rows; ++row) {
    int32_t previous = -1;
    for (int32_t i = starts[row]; i < starts[row + 1]; ++i) {
      if (columns[i] <= previous || columns[i] >= mask_columns) {
        return InvalidArgument("the layout is damaged: the columns of block row ", row,
                               " must rise and stay below ", mask_columns, ", got ", columns[i]);
      }
      rows_.entries[i] = {columns[i], places.empty() ? i : places[i]};
      previous = columns[i];
    }
  }
  OrderLongestFirst(rows_);
  columns_ = Transposed(rows_);
  return {};
}

size_t LayoutPlan::bytes() const {
  return 16 * columns_.entries.size() + 8 * (columns_.starts.size() + rows_.starts.size());
}

}  // namespace tfbs
