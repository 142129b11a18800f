#include "cuda/kernels/attention.h"

#include <algorithm>

#include "core/mask_plan.h"
#include "cuda/launch/launchers.h"

namespace tfbs::cuda {
namespace {

struct MaskTable {
  explicit MaskTable(const MaskPlan& plan)
      : starts(table.Append(plan.starts)),
        pool(table.Append(plan.pool)),
        nodes(table.Append(plan.nodes)) {}

  size_t bytes() const { return table.bytes(); }

  Table table;
  Table::Part<int32_t> starts, pool;
  Table::Part<MaskNode> nodes;
};

AttentionParameters TakeWorkspace(const AttentionGradArgs& args, Workspace& workspace) {
  const AttentionInputs& in = args.inputs;
  AttentionParameters p{};
  p.args = args;
  p.summaries = workspace.Take<KeySummary>(in.batch * SummariesPerExample(in));
  const int64_t tiles = in.batch * in.heads * CeilDiv(in.query_length, kStepRows);
  p.statistics = workspace.Take<QueryStatistics>(args.doutput ? tiles : 0);
  DynamicMask& dynamic = p.args.inputs.dynamic;
  dynamic.words = workspace.Take<uint32_t>(dynamic.num_words());
  dynamic.coverages = workspace.Take<uint8_t>(dynamic.num_tiles());
  return p;
}

// A few queries give few blocks, so these share out the keys, four steps or more to each.
int Splits(const AttentionInputs& in) {
  const MaskProgram mask = in.mask->program();
  const int64_t keys = std::min<int64_t>(int64_t{mask.high} - mask.low + 1, in.key_length);
  const int64_t blocks = in.batch * in.heads;
  if (in.query_length > kStepRows / 4 || blocks == 0) return 1;
  if (GetTuning().splits) return GetTuning().splits;
  return std::clamp<int64_t>(keys / (4 * kStepRows), 1,
                             CeilDiv(2 * kNominalMultiprocessors, blocks));
}

AttentionParameters TakeWorkspace(const AttentionArgs& args, Workspace& workspace) {
  AttentionGradArgs inputs_alone{};
  inputs_alone.inputs = args.inputs;
  AttentionParameters p = TakeWorkspace(inputs_alone, workspace);
  p.output = args.output, p.logsumexp = args.logsumexp;
  const AttentionInputs& in = args.inputs;
  p.splits = Splits(in);
  const int64_t partials = p.splits > 1 ? in.batch * in.heads * in.query_length * p.splits : 0;
  p.partials = workspace.Take<float>(partials * (2 + in.value_size));
  return p;
}

// Does what every pass needs first.
Status Begin(AttentionParameters& p, const Queue& queue) {
  const AttentionGradArgs& a = p.args;
  const AttentionInputs& in = a.inputs;
  const int vector = 16 / SizeOf(in.query.dtype);
  p.aligned = in.key_size % vector == 0 && in.value_size % vector == 0 &&
              Aligned(in.query, in.key, in.value, p.output, a.doutput, a.output, a.dquery, a.dkey,
                      a.dvalue);
  p.mask = in.mask->program();
  if (p.mask.programs > 0) {
    const MaskTable& mask = Plan::Extension<MaskTable>(*in.mask);
    const void* table = nullptr;
    TFBS_RETURN_IF_ERROR(queue.Upload(mask.table, table));
    p.mask.starts = mask.starts.In(table), p.mask.nodes = mask.nodes.In(table),
    p.mask.pool = mask.pool.In(table);
  }
  TFBS_RETURN_IF_ERROR(queue.Launch(
      {"attention_index_mask", CeilDiv(in.dynamic.num_tiles(), kPrepareThreads), kPrepareThreads},
      in.dynamic));
  return queue.Launch(
      {"attention_summarize", CeilDiv(in.batch * SummariesPerExample(in), kPrepareThreads),
       kPrepareThreads},
      p);
}

LaunchConfig Chunked(const std::string& pass, int64_t blocks, DType dtype, const Queue& queue) {
  return {pass + "_chunked_" + Arithmetic(dtype, queue.device(), queue.allow_tf32()), blocks,
          2 * kStepRows, ChunkedBytes(SizeOf(dtype)) + WalkBytes(2 * kStepRows, true)};
}

// A pass whose own side has this length and these heads, and whose results have these columns.
Status LaunchPass(const std::string& pass, int length, int heads, int columns,
                  AttentionParameters p, const Queue& queue) {
  const AttentionInputs& in = p.args.inputs;
  const DType dtype = in.query.dtype;
  const int size = RoundUp(std::max(in.key_size, in.value_size), 64);
  const int rows = p.output ? kForwardRows : kBackwardRows;
  const int bytes = ResidentBytes(size, rows, p.output ? 1 : 2) + WalkBytes(2 * rows, !p.output);
  const Device& device = queue.device();
  if (dtype != DType::kFloat32 && p.aligned && size <= 128 && in.soft_cap == 0 &&
      RunsOn("resident", device.capability) && bytes <= device.max_shared_bytes) {
    p.tiles = CeilDiv(length, rows), p.slices = 1;
    return queue.Launch({pass + "_resident" + std::to_string(size) + "_" + Suffix(dtype),
                         in.batch * heads * p.tiles * p.splits, 2 * rows, bytes},
                        p);
  }
  p.tiles = CeilDiv(length, kStepRows), p.slices = std::max<int>(1, CeilDiv(columns, 64));
  return queue.Launch(Chunked(pass, in.batch * heads * p.tiles * p.slices * p.splits, dtype, queue),
                      p);
}

Status LaunchBiasGrad(AttentionParameters p, const Queue& queue) {
  const AttentionInputs& in = p.args.inputs;
  const int64_t* strides = in.bias_strides;
  // A softmax ignores what is added to all its keys alike.
  if (strides[3] == 0 || p.args.bias_size == 0) return queue.Clear(p.args.dbias, p.args.bias_size);
  p.tiles = strides[2] ? CeilDiv(in.query_length, kStepRows) : 1;
  p.slices = CeilDiv(in.key_length, kStepRows);
  const int64_t blocks =
      (strides[0] ? in.batch : 1) * (strides[1] ? in.heads : 1) * p.tiles * p.slices;
  return queue.Launch(Chunked("attention_dbias", blocks, in.query.dtype, queue), p);
}

}  // namespace

void Reserve(const AttentionArgs& args, Workspace& workspace) { TakeWorkspace(args, workspace); }

Status Launch(const AttentionArgs& args, Workspace workspace, const Queue& queue) {
  const AttentionInputs& in = args.inputs;
  AttentionParameters p = TakeWorkspace(args, workspace);
  TFBS_RETURN_IF_ERROR(Begin(p, queue));
  TFBS_RETURN_IF_ERROR(LaunchPass("attention", in.query_length, in.heads, in.value_size, p, queue));
  const int64_t rows = p.splits > 1 ? in.batch * in.heads * in.query_length : 0;
  return queue.Launch(
      {std::string("attention_merge_") + Suffix(in.query.dtype), rows, kPrepareThreads}, p);
}

void Reserve(const AttentionGradArgs& args, Workspace& workspace) {
  TakeWorkspace(args, workspace);
}

Status Launch(const AttentionGradArgs& args, Workspace workspace, const Queue& queue) {
  const AttentionInputs& in = args.inputs;
  AttentionParameters p = TakeWorkspace(args, workspace);
  TFBS_RETURN_IF_ERROR(Begin(p, queue));
  p.tiles = CeilDiv(in.query_length, kStepRows);
  TFBS_RETURN_IF_ERROR(queue.Launch({std::string("attention_prepare_") + Suffix(in.query.dtype),
                                     in.batch * in.heads * p.tiles, kPrepareThreads},
                                    p));
  TFBS_RETURN_IF_ERROR(
      LaunchPass("attention_dq", in.query_length, in.heads, in.key_size, p, queue));
  TFBS_RETURN_IF_ERROR(LaunchPass("attention_dkv", in.key_length, in.key_heads,
                                  std::max(in.key_size, in.value_size), p, queue));
  return args.dbias ? LaunchBiasGrad(p, queue) : Status();
}

}  // namespace tfbs::cuda
