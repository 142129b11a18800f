// The device tables of a layout or of channel groups.
#ifndef TFBS_CUDA_LAUNCH_LINE_TABLES_H_
#define TFBS_CUDA_LAUNCH_LINE_TABLES_H_

#include "core/connections.h"
#include "core/panels.h"
#include "cuda/kernels/product.h"
#include "cuda/launch/queue.h"

namespace tfbs::cuda {

// One direction of a plan.
struct LineTable {
  Lines sizes{};  // without its pointers
  Table::Part<int32_t> starts, columns, output_ids;
  Table::Part<BlockEntry> entries;
  Table::Part<GroupTerm> terms;
  bool has_groups = false;
  int32_t longest = 0;  // in entries or terms

  // Both lists are longest first. In `cut`, the lines that would hold up a small batch are in
  // several segments, which `joins` puts together again.
  Table::Part<Segment> whole, cut, joins;
  int32_t slots = 0;

  int64_t total() const { return has_groups ? terms.size : entries.size; }
  Lines In(const void* table) const;
};

// Both directions share one allocation, so that training uploads a plan once.
struct LineTables {
  explicit LineTables(const LayoutPlan& plan);
  explicit LineTables(const GroupPlan& plan);
  // Packed weights, as blocks of one tile. They have no transposed direction.
  LineTables(const LayoutPlan& plan, const Panels& panels);

  static const LineTables& Of(const Connections& connections);
  static const LineTables& Of(const Weights& weights);
  size_t bytes() const { return table.bytes(); }

  Table table;
  LineTable directions[2];  // by whether the product is transposed
};

// The rows of one phase of a convolution, and those of a matmul.
Rows MakeRows(const ConvGeometry& geometry, const ConvPhase& phase);
ConvGeometry MatmulGeometry(int64_t rows);

}  // namespace tfbs::cuda

#endif  // TFBS_CUDA_LAUNCH_LINE_TABLES_H_
