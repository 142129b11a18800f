#include "cuda/launch/line_tables.h"

#include <algorithm>

namespace tfbs::cuda {
namespace {

Table::Part<Segment> AppendLongestFirst(std::vector<Segment> segments, Table& table) {
  std::stable_sort(segments.begin(), segments.end(), [](const Segment& a, const Segment& b) {
    return a.end - a.begin > b.end - b.begin;
  });
  return table.Append(segments);
}

void AppendLines(const std::vector<int32_t>& starts, LineTable& lines, Table& table) {
  // A piece is one block's fair share of a single run of rows, but deep enough to pay for its slot.
  const int64_t piece = std::max(CeilDiv(starts.back(), 2 * kNominalMultiprocessors),
                                 CeilDiv(1024, lines.sizes.in_block.value));
  std::vector<Segment> whole, cut, joins;
  for (int32_t line = 0; line < lines.sizes.count; ++line) {
    const int32_t begin = starts[line], length = starts[line + 1] - begin;
    const int32_t pieces = lines.has_groups ? 0 : length / piece;
    lines.longest = std::max(lines.longest, length);
    whole.push_back({line, begin, begin + length, -1});
    if (pieces < 2) {
      cut.push_back(whole.back());
      continue;
    }
    joins.push_back({line, lines.slots, lines.slots + pieces, -1});
    const auto edge = [&](int64_t i) { return static_cast<int32_t>(begin + length * i / pieces); };
    for (int32_t i = 0; i < pieces; ++i) cut.push_back({line, edge(i), edge(i + 1), lines.slots++});
  }
  lines.starts = table.Append(starts);
  lines.whole = AppendLongestFirst(std::move(whole), table);
  if (joins.empty()) return;
  lines.cut = AppendLongestFirst(std::move(cut), table);
  lines.joins = table.Append(joins);
}

}  // namespace

Lines LineTable::In(const void* table) const {
  Lines lines = sizes;
  lines.starts = starts.In(table);
  if (has_groups) {
    lines.terms = terms.In(table);
    lines.columns = columns.In(table);
    lines.output_ids = output_ids.In(table);
  } else {
    lines.entries = entries.In(table);
  }
  return lines;
}

LineTables::LineTables(const LayoutPlan& plan) {
  for (bool transpose : {false, true}) {
    const BlockLines& source = plan.lines(transpose);
    LineTable& lines = directions[transpose];
    const int width = plan.block_columns();
    lines.sizes = {{},
                   {},
                   {},
                   {},
                   {},
                   source.size(),
                   source.inputs,
                   source.outputs,
                   source.out_block,
                   Divisor(source.in_block),
                   transpose ? 1 : width,
                   transpose ? width : 1,
                   NumWeights({&plan, nullptr})};
    lines.entries = table.Append(source.entries);
    AppendLines(source.starts, lines, table);
  }
}

LineTables::LineTables(const GroupPlan& plan) {
  for (bool transpose : {false, true}) {
    const GroupLines& source = plan.lines(transpose);
    LineTable& lines = directions[transpose];
    lines.sizes = {{},
                   {},
                   {},
                   {},
                   {},
                   source.size(),
                   source.inputs,
                   source.outputs,
                   kGroupLineWidth,
                   Divisor(1),
                   0,
                   0,
                   plan.num_weights()};
    lines.has_groups = true;
    lines.terms = table.Append(source.terms);
    lines.columns = table.Append(source.columns);
    lines.output_ids = table.Append(source.output_ids);
    AppendLines(source.starts, lines, table);
  }
}

LineTables::LineTables(const LayoutPlan& plan, const Panels& panels) {
  std::vector<BlockEntry> entries(panels.sources.size());
  for (size_t i = 0; i < entries.size(); ++i) entries[i] = {panels.sources[i], static_cast<int>(i)};
  Lines& sizes = directions[0].sizes;
  sizes.count = panels.starts.size() - 1;
  sizes.inputs = plan.inputs();
  sizes.outputs = plan.outputs();
  sizes.in_block = Divisor(kTileSide);
  sizes.out_block = sizes.input_stride = kTileSide;
  sizes.output_stride = 1;
  sizes.weights = entries.size() * kTileSize;
  directions[0].entries = table.Append(entries);
  AppendLines(panels.starts, directions[0], table);
}

const LineTables& LineTables::Of(const Weights& weights) {
  struct OfPanels : LineTables {
    explicit OfPanels(const LayoutPlan& plan) : LineTables(plan, Panels(plan)) {}
  };
  if (weights.packing == Packing::kTiles) return Plan::Extension<OfPanels>(*weights.index);
  return Plan::Extension<LineTables>(*weights.index);
}

const LineTables& LineTables::Of(const Connections& connections) {
  return *VisitPlan(connections,
                    [](const auto& plan) { return &Plan::Extension<LineTables>(plan); });
}

Rows MakeRows(const ConvGeometry& geometry, const ConvPhase& phase) {
  Rows rows{phase, 0, {}, {}, {}, {}, 1, 1, true, geometry.channels_first};
  int positions = 1, taps = 1;
  for (int d = 0; d < 3; ++d) {
    const PhaseAxis& axis = phase.axes[d];
    rows.positions[d] = Divisor(std::max(axis.positions, 1));
    rows.taps[d] = Divisor(std::max(axis.taps, 1));
    rows.source_positions *= axis.source_size;
    rows.result_positions *= axis.result_size;
    positions *= axis.positions, taps *= axis.taps;
  }
  rows.count = geometry.batch * positions;
  rows.image_positions = Divisor(std::max(positions, 1));
  rows.all_taps = Divisor(std::max(taps, 1));
  rows.has_taps = taps > 0;
  return rows;
}

ConvGeometry MatmulGeometry(int64_t rows) { return {rows, {}, false}; }

}  // namespace tfbs::cuda
