// Cuts attention and its gradient into tasks. Whatever affects the order of a sum is chosen from
// the problem alone, never from the number of threads, so that the results do not depend on that.
#include "core/mask_plan.h"
#include "cpu/launch/launchers.h"

namespace tfbs::cpu {
namespace {

constexpr int kSide = AttentionShared::kSide;
// Work is cut finer than is best for one thread only while there are fewer tasks than this.
constexpr int64_t kEnoughTasks = 32;
// The most rows in a query tile whose scores are made without transposing the keys.
constexpr int kGemvRows = 4;

// The largest divisor of `number` that is at most `limit`, or 1.
int LargestDivisor(int number, int limit) {
  int divisor = std::clamp(limit, 1, number);
  while (number % divisor != 0) --divisor;
  return divisor;
}

// The most keys in the reach of this many adjacent queries.
int64_t KeysInReach(const AttentionShared& job, int queries) {
  return std::clamp<int64_t>(int64_t{job.mask.high} - job.mask.low + queries, 0, job.in.key_length);
}

// How many heads have their queries in one query tile of the forward pass.
int TileHeads(const AttentionInputs& in) {
  return LargestDivisor(in.heads / in.key_heads, kSide / std::max(in.query_length, 1));
}

struct SummaryJob {
  const AttentionInputs& in;
  KeySummary* summaries;
};

void SummarizeExample(const SummaryJob& job, int64_t example, int) {
  const int64_t count = SummariesPerExample(job.in);
  for (int64_t i = example * count; i < (example + 1) * count; ++i) {
    job.summaries[i] = Summarize(job.in, i);
  }
}

void PrepareTileRow(const DynamicMask& mask, int64_t task, int) {
  const int64_t plane = task / mask.query_tiles();
  const int row = task % mask.query_tiles();
  for (int tile = 0; tile < mask.key_tiles(); ++tile) mask.Prepare(plane, row, tile);
}

// Sets what both passes share, summarises the keys' padding and segments, and packs a tensor mask.
void PrepareSharedJob(const AttentionInputs& in, AttentionShared& job, Context& context) {
  job.in = in;
  job.mask = in.mask->program();
  job.key_step = RoundUp(in.key_size, context.build.lanes);
  job.value_step = RoundUp(in.value_size, context.build.lanes);
  // Both passes must round a score alike, or a large bias would make them disagree on its weight.
  job.is_gemv = TileHeads(in) * in.query_length <= kGemvRows;
  job.chunk = AttentionShared::kMaxChunk / (in.key_size + in.value_size > 128 ? 2 : 1);
  job.chunk = std::clamp<int>(RoundUp(in.key_length, kSide), kSide, job.chunk);
  const int64_t count = in.batch * SummariesPerExample(in);
  KeySummary* summaries = context.workspace.Take<KeySummary>(count);
  job.summaries = summaries;
  context.Run(SummarizeExample, SummaryJob{in, summaries}, count > 0 ? in.batch : 0,
              context.Workers(64.0 * count));
  DynamicMask& dynamic = job.in.dynamic;
  dynamic.words = context.workspace.Take<uint32_t>(dynamic.num_words());
  dynamic.coverages = context.workspace.Take<uint8_t>(dynamic.num_tiles());
  context.Run(PrepareTileRow, dynamic, dynamic.planes() * dynamic.query_tiles(),
              context.Workers(16.0 * (dynamic.num_words() + dynamic.num_tiles())));
}

int MostQueriesInBlock(const AttentionInputs& in) {
  return std::min(in.query_length, AttentionJob::kMaxRows);
}

int64_t CountBlocks(const AttentionJob& job) {
  const AttentionInputs& in = job.in;
  return in.batch * (in.heads / job.block_heads) * CeilDiv(in.query_length, job.block_queries);
}

// Chooses how many heads and queries a task of the forward pass takes, and into how many shares its
// keys are split.
void CutForwardPass(AttentionJob& job) {
  const AttentionInputs& in = job.in;
  job.tile_heads = job.block_heads = TileHeads(in);
  job.block_queries = MostQueriesInBlock(in);
  if (in.query_length <= kSide) {
    // Decoding is bound by memory, and the heads of a key lie side by side in it.
    const int tile_rows = job.tile_heads * in.query_length;
    const int most = (job.is_gemv ? AttentionJob::kMaxRows : 2 * kSide) / tile_rows;
    job.block_heads *= LargestDivisor(in.heads / job.tile_heads, most);
  }
  while (job.block_queries > 2 * kSide && CountBlocks(job) < kEnoughTasks) {
    job.block_queries = RoundUp(job.block_queries / 2, kSide);
  }
  // A share is long enough that its partial sums are small beside its keys.
  const int64_t rows_per_key_head = int64_t{in.heads} * in.query_length / in.key_heads;
  const int64_t share = std::max<int64_t>(256, 8 * rows_per_key_head);
  job.splits = std::clamp<int64_t>(KeysInReach(job, job.block_queries) / share, 1,
                                   CeilDiv(kEnoughTasks, CountBlocks(job)));
}

// The room that scratch has, if the workspace is to stay within the size of the op's tensors.
int64_t SpareBytes(const Context& context, const AttentionInputs& in, int passes) {
  const int64_t rows =
      in.batch * (int64_t{in.heads} * in.query_length + int64_t{in.key_heads} * in.key_length);
  return rows * passes * (in.key_size + in.value_size) * SizeOf(in.query.dtype) -
         context.workspace.bytes();
}

int64_t ScratchBytes(int64_t floats) { return 4 * floats + 8 * Workspace::kAlignment; }

// As many workers as the work is worth, and whose scratch fits within the size of the op's tensors.
// `passes` is 1, or 2 for the gradient, which has twice the tensors and over twice the products.
int AttentionWorkers(const Context& context, const AttentionShared& job, int passes,
                     int64_t scratch_floats) {
  const AttentionInputs& in = job.in;
  const int64_t sizes = passes * (in.key_size + in.value_size);
  const int64_t queries = in.batch * in.heads * in.query_length,
                key_heads = in.batch * in.key_heads;
  const double cost =
      (queries + 8.0 * key_heads) * (KeysInReach(job, kSide) + kSide) * sizes / context.build.lanes;
  const int64_t room = SpareBytes(context, in, passes) / ScratchBytes(scratch_floats);
  return std::clamp<int64_t>(room, 1, context.Workers(cost));
}

// What one worker of the forward pass needs, for blocks of so many queries.
int64_t ScratchFloats(const AttentionJob& job, int64_t queries) {
  return (job.block_heads * queries + job.chunk) * (job.key_step + job.value_step);
}

// The bytes of all workers' scratch: enough for the largest blocks, if that much is spare.
int64_t RoomForBlocks(const Context& context, const AttentionJob& job, int workers) {
  const int64_t least = workers * ScratchBytes(ScratchFloats(job, job.block_queries));
  const int64_t most = workers * ScratchBytes(ScratchFloats(job, MostQueriesInBlock(job.in)));
  return std::clamp(SpareBytes(context, job.in, 1), least, most);
}

// Larger blocks pack the keys less often, and a few workers need only a few blocks. If the keys are
// not split, the size of a block does not affect the results.
void EnlargeBlocks(AttentionJob& job, int workers, int64_t room) {
  const int most = MostQueriesInBlock(job.in);
  while (job.splits == 1 && job.block_queries < most) {
    AttentionJob larger = job;
    larger.block_queries = std::min(2 * job.block_queries, most);
    const bool fits = workers * ScratchBytes(ScratchFloats(job, larger.block_queries)) <= room;
    if (!fits || CountBlocks(larger) < 4 * workers) return;
    job = larger;
  }
}

// Float32 sums for an output, which holds them itself if it can.
RoundSumsJob TakeSums(Output output, int64_t size, Context& context) {
  const bool own = output.dtype == DType::kFloat32;
  return {own ? output.as<float>() : context.workspace.Take<float>(size), output, size};
}

void ClearSums(const RoundSumsJob& job, int64_t task, int) {
  const int64_t first = task * RoundSumsJob::kPiece;
  std::fill_n(job.sums + first, std::min(RoundSumsJob::kPiece, job.size - first), 0.0f);
}

void ForPieces(Kernel<RoundSumsJob>* kernel, const RoundSumsJob& job, const Context& context) {
  context.Run(kernel, job, CeilDiv(job.size, RoundSumsJob::kPiece),
              context.Workers(0.25 * job.size));
}

}  // namespace

void Launch(const AttentionArgs& args, Context& context) {
  const AttentionInputs& in = args.inputs;
  const int64_t rows = in.batch * in.heads * in.query_length;
  if (rows == 0) return;
  AttentionJob job{};
  PrepareSharedJob(in, job, context);
  job.output = args.output;
  job.logsumexp = args.logsumexp.as<float>();

  CutForwardPass(job);
  if (job.splits > 1) {
    job.partials = context.workspace.Take<float>(rows * job.splits * (2 + in.value_size));
  }

  const int workers = AttentionWorkers(context, job, 1, ScratchFloats(job, job.block_queries));
  const int64_t room = RoomForBlocks(context, job, workers);
  // All the room is asked for, since the workspace must not shrink with more threads.
  if (context.sizing()) return static_cast<void>(context.workspace.Take<char>(room));
  EnlargeBlocks(job, workers, room);
  const int64_t block_rows = job.block_heads * job.block_queries;
  job.queries = context.TakeScratch<float>(workers, block_rows * job.key_step);
  job.sums = context.TakeScratch<float>(workers, block_rows * job.value_step);
  job.keys = context.TakeScratch<float>(workers, job.chunk * job.key_step);
  job.values = context.TakeScratch<float>(workers, job.chunk * job.value_step);
  context.Run(context.build.Attention, job, CountBlocks(job) * job.splits, workers);
  if (job.splits > 1) context.Run(context.build.MergeAttention, job, rows, workers);
}

void Launch(const AttentionGradArgs& args, Context& context) {
  const AttentionInputs& in = args.inputs;
  AttentionGradJob job{};
  PrepareSharedJob(in, job, context);
  job.doutput = args.doutput, job.output = args.output;
  job.logsumexp = args.logsumexp.as<const float>();
  job.dlogsumexp = args.dlogsumexp.as<const float>();
  job.dkey = args.dkey, job.dvalue = args.dvalue;
  const int64_t rows = in.batch * in.heads * in.query_length;
  job.deltas = context.workspace.Take<float>(rows);
  const RoundSumsJob dquery = TakeSums(args.dquery, rows * in.key_size, context);
  const RoundSumsJob dbias = TakeSums(args.dbias, args.dbias ? args.bias_size : 0, context);
  job.dquery = dquery.sums;

  // A softmax ignores what is added to all its keys alike.
  const bool bias_grad = args.dbias && in.bias_strides[3] != 0;
  job.dbias = bias_grad ? dbias.sums : nullptr;
  job.task_examples = bias_grad && in.bias_strides[0] == 0 ? std::max<int64_t>(in.batch, 1) : 1;
  job.task_key_heads = bias_grad && in.bias_strides[1] == 0 ? in.key_heads : 1;
  job.chains = in.batch / job.task_examples * (in.key_heads / job.task_key_heads);
  const auto tasks = [&] { return job.chains * CeilDiv(in.key_length, job.chunk); };
  while (job.chunk > 2 * kSide && tasks() < kEnoughTasks) job.chunk = RoundUp(job.chunk / 2, kSide);
  job.progress = context.workspace.Take<int64_t>(tasks());

  const int64_t keys = job.chunk * job.key_step, values = job.chunk * job.value_step;
  const int64_t query_tile = std::min(kSide, in.query_length);
  const int workers = AttentionWorkers(
      context, job, 2, 3 * keys + 2 * values + query_tile * (2 * job.key_step + job.value_step));
  for (Scratch<float>* scratch : {&job.key_columns, &job.keys, &job.dkeys}) {
    *scratch = context.TakeScratch<float>(workers, keys);
  }
  job.value_columns = context.TakeScratch<float>(workers, values);
  job.dvalues = context.TakeScratch<float>(workers, values);
  job.queries = context.TakeScratch<float>(workers, query_tile * job.key_step);
  job.dqueries = context.TakeScratch<float>(workers, query_tile * job.key_step);
  job.doutputs = context.TakeScratch<float>(workers, query_tile * job.value_step);
  if (context.sizing()) return;

  std::fill_n(job.progress, tasks(), 0);
  ForPieces(ClearSums, dbias, context);
  context.Run(context.build.PrepareAttentionGrad, job, CeilDiv(in.batch * in.query_length, kSide),
              workers);
  context.Run(context.build.AttentionGrad, job, tasks(), workers);
  for (const RoundSumsJob& sums : {dquery, dbias}) {
    if (sums.output.dtype != DType::kFloat32) ForPieces(context.build.RoundSums, sums, context);
  }
}

}  // namespace tfbs::cpu
