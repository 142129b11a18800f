// Runs a recurrence step by step: a packed product, and then the cell.
#include "cpu/launch/launchers.h"

namespace tfbs::cpu {

void Launch(const RecurrenceArgs& args, Context& context) {
  const int64_t size = args.states * args.state_size();
  if (size == 0) return;
  if (args.steps == 0) {
    if (!context.sizing()) std::copy_n(args.initial, size, args.last);
    return;
  }
  float* const products = context.workspace.Take<float>(args.batch * args.product_width);
  RecurrenceStep step{args, 0, products, context.workspace.Take<float>(size)};
  if (context.sizing()) return Launch(step.Product(), context);
  // The other workers are awake after the product, so they are worth giving less work than usual.
  const int workers =
      context.Workers(32.0 * args.instructions * args.state_size() / context.build.lanes);
  const int64_t tasks = args.batch * CeilDiv(args.units, kCellUnits);
  for (; step.index < args.steps; ++step.index) {
    Context of_product = context;  // so that each step takes the same workspace
    Launch(step.Product(), of_product);
    context.RunInShares(context.build.Cell, step, tasks, workers);
  }
}

}  // namespace tfbs::cpu
