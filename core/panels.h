// The index of packed weights: which tiles each panel has, and which inputs each tile reads.
// weights.h defines tiles and panels.
#ifndef TFBS_CORE_PANELS_H_
#define TFBS_CORE_PANELS_H_

#include <vector>

#include "core/layout_plan.h"
#include "core/op.h"
#include "core/weights.h"

namespace tfbs {

// The tiles of a layout whose blocks are whole tiles, in the order of Packing::kTiles. A dense
// matrix is one block, so a graph holds a few bytes for it.
struct Panels {
  explicit Panels(const LayoutPlan& plan);

  static const Panels& Of(const LayoutPlan& plan) { return Plan::Extension<Panels>(plan); }
  // Counts the tiles without building the lists.
  static int64_t CountTiles(const LayoutPlan& plan);

  size_t bytes() const { return 4 * (starts.size() + sources.size() + alike.size()); }

  std::vector<int32_t> starts;   // panel i has the tiles from starts[i] to starts[i + 1]
  std::vector<int32_t> sources;  // a tile reads the inputs from kTileSide times this
  // For each panel, the length of the run of panels, starting there, that read the same tiles of x.
  std::vector<int32_t> alike;
  // Whether most panels are lone: they read other tiles of x than both of their neighbours.
  bool are_mostly_lone;
  // Whether each panel has both tiles of every group of inputs that it reads.
  bool has_whole_groups;
};

// Reads the layout of packed weights, whose blocks are whole tiles, and the number of those tiles.
Status GetTiledPlan(const Attributes& attributes, std::shared_ptr<const LayoutPlan>& plan,
                    int64_t& tiles);

}  // namespace tfbs

#endif  // TFBS_CORE_PANELS_H_
