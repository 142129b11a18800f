// Lists the tiles of each panel, from a layout's blocks.
#include "core/panels.h"

#include <algorithm>

namespace tfbs {
namespace {

// How many tiles of the block at this place lie within the matrix, along one side.
int64_t TilesInside(int64_t place, int64_t block, int64_t size) {
  return CeilDiv(std::min(block, size - place * block), kTileSide);
}

std::vector<int32_t> CountAlike(const Panels& panels) {
  const auto start = [&](int64_t panel) { return panels.sources.begin() + panels.starts[panel]; };
  std::vector<int32_t> alike(panels.starts.size() - 1, 1);
  for (int64_t i = static_cast<int64_t>(alike.size()) - 2; i >= 0; --i) {
    if (std::equal(start(i), start(i + 1), start(i + 1), start(i + 2))) alike[i] += alike[i + 1];
  }
  return alike;
}

size_t CountLone(const std::vector<int32_t>& alike) {
  size_t lone = 0;
  for (size_t i = 0; i < alike.size(); i += alike[i]) lone += alike[i] == 1;
  return lone;
}

bool HasWholeGroups(const Panels& panels) {
  const auto is_odd = [](int32_t number) { return number % 2 != 0; };
  if (std::any_of(panels.starts.begin(), panels.starts.end(), is_odd)) return false;
  for (size_t i = 0; i < panels.sources.size(); i += 2) {
    if (is_odd(panels.sources[i]) || panels.sources[i + 1] != panels.sources[i] + 1) return false;
  }
  return true;
}

}  // namespace

int64_t Panels::CountTiles(const LayoutPlan& plan) {
  const BlockLines& lines = plan.lines(false);
  int64_t tiles = 0;
  for (int32_t line = 0; line < lines.size(); ++line) {
    if (lines.length(line) == 0) continue;
    // Only the last block of a line can overhang the inputs.
    const int32_t last = lines.entries[lines.starts[line + 1] - 1].source;
    const int64_t depth = (lines.length(line) - int64_t{1}) * (lines.in_block / kTileSide) +
                          TilesInside(last, lines.in_block, lines.inputs);
    tiles += depth * TilesInside(line, lines.out_block, lines.outputs);
  }
  return tiles;
}

Panels::Panels(const LayoutPlan& plan) : starts{0} {
  const BlockLines& lines = plan.lines(false);
  sources.reserve(CountTiles(plan));
  for (int64_t output = 0; output < lines.outputs; output += kTileSide) {
    const int64_t line = output / lines.out_block;
    for (int32_t i = lines.starts[line]; i < lines.starts[line + 1]; ++i) {
      const int32_t block = lines.entries[i].source;
      for (int tile = 0; tile < TilesInside(block, lines.in_block, lines.inputs); ++tile) {
        sources.push_back(block * (lines.in_block / kTileSide) + tile);
      }
    }
    starts.push_back(sources.size());
  }
  alike = CountAlike(*this);
  are_mostly_lone = 2 * CountLone(alike) > alike.size();
  has_whole_groups = HasWholeGroups(*this);
}

Status GetTiledPlan(const Attributes& attributes, std::shared_ptr<const LayoutPlan>& plan,
                    int64_t& tiles) {
  TFBS_RETURN_IF_ERROR(GetPlan(attributes.plan(), plan));
  if (plan->block_rows() % kTileSide || plan->block_columns() % kTileSide) {
    return InvalidArgument("the sides of the layout's blocks must be multiples of ", kTileSide);
  }
  tiles = Panels::CountTiles(*plan);
  return CheckRange("the number of tiles", tiles, 0, LayoutPlan::kMaxBlocks);
}

}  // namespace tfbs
