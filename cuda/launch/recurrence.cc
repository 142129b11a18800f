// Runs a recurrence with a launch for each product and instruction. That is no faster than
// TensorFlow's own loop, and serves a model that was optimised for a CPU.
#include "cuda/kernels/programs.h"
#include "cuda/launch/launchers.h"

namespace tfbs::cuda {
namespace {

struct Scratch {
  Scratch(const RecurrenceArgs& args, Workspace& workspace)
      : products(workspace.Take<float>(args.batch * args.product_width)),
        spare_states(workspace.Take<float>(args.states * args.state_size())),
        computed(workspace.Take<float>(args.instructions * args.state_size())) {}

  float *products, *spare_states, *computed;
};

Status Compute(const CellParameters& parameters, const Queue& queue) {
  return queue.Launch({"cell", CeilDiv(parameters.size, kHelperThreads), kHelperThreads},
                      parameters);
}

Status Copy(CellValue from, int64_t rows, int64_t units, float* to, const Queue& queue) {
  return Compute({Instruction::Kind::kInput, rows * units, units, from, from, nullptr, to}, queue);
}

Status RunCell(const RecurrenceStep& step, float* computed, const Queue& queue) {
  const RecurrenceArgs& args = step.args;
  const bool* const mask = args.mask ? args.mask + step.index * args.batch : nullptr;
  CellValue values[Instruction::kMost];
  for (int i = 0; i < args.instructions; ++i, computed += args.state_size()) {
    const Instruction& each = args.cell[i];
    values[i] = each.reads() ? step.Read(each) : CellValue{computed, args.units};
    if (each.reads()) continue;
    TFBS_RETURN_IF_ERROR(Compute({each.kind, args.state_size(), args.units, values[each.first],
                                  values[each.second], mask, computed},
                                 queue));
  }
  for (int64_t i = 0; i < step.results(); ++i) {
    TFBS_RETURN_IF_ERROR(
        Copy(values[args.results[i]], args.batch, args.units, step.Result(i), queue));
  }
  return {};
}

}  // namespace

void Reserve(const RecurrenceArgs& args, Workspace& workspace) {
  if (args.state_size() == 0) return;
  const Scratch scratch(args, workspace);
  Reserve(RecurrenceStep{args, 0, scratch.products, scratch.spare_states}.Product(), workspace);
}

Status Launch(const RecurrenceArgs& args, Workspace workspace, const Queue& queue) {
  if (args.state_size() == 0) return {};
  if (args.steps == 0) {
    return Copy({args.initial, args.units}, args.states * args.batch, args.units, args.last, queue);
  }
  const Scratch scratch(args, workspace);
  for (int64_t index = 0; index < args.steps; ++index) {
    const RecurrenceStep step{args, index, scratch.products, scratch.spare_states};
    TFBS_RETURN_IF_ERROR(Launch(step.Product(), workspace, queue));
    TFBS_RETURN_IF_ERROR(RunCell(step, scratch.computed, queue));
  }
  return {};
}

}  // namespace tfbs::cuda
