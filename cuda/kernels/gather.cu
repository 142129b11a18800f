// The products for everything else: any block size or alignment, channels-first data and channel
// groups. Operands are gathered element by element into the same tiles.
#include "cuda/kernels/epilogue.cuh"

namespace tfbs::cuda {

// A place in an image tensor, which is the sum of a row's place and a channel's.
struct Place {
  Site site;
  int64_t index;
};
static_assert(sizeof(Place) == kPlaceBytes);

// Rows and channels that do not exist have a negative index.
TFBS_DEVICE Place SourceRow(const RowRun& run, int index, int channels) {
  if (index >= run.size) return {{}, -1};
  const RowRun::Row row = run[index];
  return {row.site, run.Index(row.image, 0, run.rows.source_positions, channels)};
}

TFBS_DEVICE Place SourceChannel(const AnyStrip& strip, const Term& term) {
  if (!strip.Reads(term)) return {{}, -1};
  const int64_t stride = strip.rows.channels_first ? strip.rows.source_positions : 1;
  return {Tap(strip.rows, term.tap).shift, term.input * stride};
}

// Fills an operand with element(index, depth), an index into `source` or negative for zero.
// Adjacent threads take adjacent depths if `along_depth`. A thread's loads are in flight together.
template <class Shape, int kSize, int kDepth, class T, class Operand, class Element>
TFBS_DEVICE void Gather(const Operand& operand, const T* source, bool along_depth,
                        const Element& element) {
  constexpr int kCount = kSize * kDepth / Shape::kThreads, kBatch = kCount < 8 ? kCount : 8;
#pragma unroll 1
  for (int batch = 0; batch < kCount; batch += kBatch) {
    T values[kBatch];
    T* targets[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const unsigned n = (batch + i) * Shape::kThreads + threadIdx.x;
      const int index = along_depth ? n / kDepth : n % kSize;
      const int depth = along_depth ? n % kDepth : n / kSize;
      const int64_t at = element(index, depth);
      values[i] = at >= 0 ? source[at] : T{};
      targets[i] = operand.At(index, depth);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) *targets[i] = values[i];
  }
}

TFBS_DEVICE int64_t SourceIndex(const Rows& rows, int channels, const Place& row,
                                const Place& channel) {
  if (row.index < 0 || channel.index < 0 || !Inside(rows, row.site, channel.site)) return -1;
  const int64_t position = row.site.position + channel.site.position;
  return row.index + channel.index + position * (rows.channels_first ? 1 : channels);
}

template <class T, bool kTensorCores, class Shape>
TFBS_DEVICE void GatherProduct(const ProductParameters& p) {
  using Product = Tile<T, kTensorCores, Shape, true, false>;
  constexpr int kDepth = Product::kDepth;
  static_assert(Shape::kM == Shape::kThreads && Shape::kN == kGroupLineWidth);
  const ProductWork<Shape> work(p);
  const AnyStrip strip(p.lines, p.rows, work.segment, work.column);
  if (work.rows.size <= 0) return;
  const RowRun run(p.rows, work.rows.first, work.rows.size);
  Place* rows = reinterpret_cast<Place*>(SharedMemory() + Shape::kBytes);
  Place* channels = rows + Shape::kM;
  rows[threadIdx.x] = SourceRow(run, threadIdx.x, p.lines.inputs);
  const int output = strip.OutputAt(Product::template ResultColumn<1>());

  Product::Multiply(CeilDiv(strip.depth, kDepth), [&](int step, auto a, auto b) {
    const int first = step * kDepth;
    // The last step's readers are past the pipeline's barrier.
    if (threadIdx.x < kDepth)
      channels[threadIdx.x] = SourceChannel(strip, strip[first + threadIdx.x]);
    __syncthreads();
    Gather<Shape, Shape::kM, kDepth>(
        a, p.x.as<const T>(), !p.rows.channels_first, [&](int row, int k) {
          return SourceIndex(p.rows, p.lines.inputs, rows[row], channels[k]);
        });
    Gather<Shape, Shape::kN, kDepth>(b, p.weights.as<const T>(), false, [&](int column, int k) {
      const Term term = strip[first + k];
      if (output < 0 || !strip.Reads(term)) return int64_t{-1};
      return (Tap(p.rows, term.tap).index + work.rows.group) * p.lines.weights +
             strip.Weight(term, column);
    });
  });
  if (!p.rows.channels_first) return WriteProduct<T, Product, 1, true>(p, work, run, output);

  // Here adjacent threads must take adjacent rows.
  if (static_cast<int>(threadIdx.x) >= run.size) return;
  const RowRun::Row row = run[threadIdx.x];
  const int64_t positions = p.rows.result_positions;
  const int64_t index = run.Index(row.image, row.result_position, positions, p.lines.outputs);
  for (int column = 0; column < Shape::kN; ++column) {
    const int channel = strip.OutputAt(column);
    if (channel < 0) break;
    float value[1] = {*Product::Result(threadIdx.x, column)}, bias[1] = {};
    if (p.epilogue.bias) LoadEither<T>(p.epilogue.bias, channel, bias);
    Finish<T>(p.epilogue, index + channel * positions, bias, value);
  }
}

template <class T, bool kTensorCores, class Shape>
TFBS_DEVICE void GatherSampled(const SampledParameters& p) {
  using Product = Tile<T, kTensorCores, Shape, false, false>;
  constexpr int kDepth = Product::kDepth;
  const SampledWork<Shape> work(p);
  const AnyStrip strip(p.lines, p.rows, work.segment, work.column);
  if (work.first_term >= strip.depth) return;
  const RowRun run(p.rows, work.first_row, work.rows);
  Place* channels = reinterpret_cast<Place*>(SharedMemory() + Shape::kBytes);
  Place* rows = channels + Shape::kM;
  channels[threadIdx.x] = SourceChannel(strip, strip[work.first_term + threadIdx.x]);
  const bool by_rows = p.rows.channels_first;

  Product::Multiply(CeilDiv(run.size, kDepth), [&](int step, auto a, auto b) {
    const int first = step * kDepth;
    if (threadIdx.x < kDepth)
      rows[threadIdx.x] = SourceRow(run, first + threadIdx.x, p.lines.inputs);
    __syncthreads();
    Gather<Shape, Shape::kM, kDepth>(a, p.a.as<const T>(), by_rows, [&](int term, int k) {
      return SourceIndex(p.rows, p.lines.inputs, rows[k], channels[term]);
    });
    Gather<Shape, Shape::kN, kDepth>(b, p.b.as<const T>(), by_rows, [&](int column, int k) {
      const int64_t output = strip.OutputAt(column), positions = p.rows.result_positions;
      if (output < 0 || first + k >= run.size) return int64_t{-1};
      int image = run.first_position + first + k;
      const int position = p.rows.image_positions.Split(image);
      return run.Index(image, position, positions, p.lines.outputs) +
             output * (by_rows ? positions : 1);
    });
  });

  const int column = Product::template ResultColumn<1>();
  const bool has_output = strip.OutputAt(column) >= 0;
  if (!strip.HasWeights(column)) return;
  const int terms = min(Shape::kM, strip.depth - work.first_term);
  Product::template Results<1>(terms, [&](int row, auto& value) {
    const Term term = strip[work.first_term + row];
    WriteSampled<T>(p, work.part, term, strip.Weight(term, column), has_output && strip.Reads(term),
                    value);
  });
}

TFBS_GATHER_KERNELS(TFBS_DEFINE_KERNEL)

}  // namespace tfbs::cuda
