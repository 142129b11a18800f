// Weight gradients, for blocks and channels-last data that can be copied 16 bytes at a time. The
// blocks of a line are stacked into one tall tile, so that they share the reads of b.
#include "cuda/kernels/epilogue.cuh"

namespace tfbs::cuda {

template <class T, bool kTensorCores, class Shape, bool kImages>
TFBS_DEVICE void WideSampled(const SampledParameters& p) {
  using Product = Tile<T, kTensorCores, Shape, false, false>;
  constexpr int kDepth = Product::kDepth, V = kWide<T>;
  constexpr int kChunksA = Product::A::kChunks, kChunksB = Product::B::kChunks;
  const SampledWork<Shape> work(p);
  const BlockStrip<kImages> strip(p.lines, p.rows, work.segment, work.column);
  if (work.first_term >= strip.depth) return;
  const RowRun run(p.rows, work.first_row, work.rows);

  // A thread keeps to one chunk of a and one of b, and so to one term.
  const int inputs = p.lines.inputs, outputs = p.lines.outputs;
  const int a_chunk = threadIdx.x % kChunksA, a_row = threadIdx.x / kChunksA;
  const int b_chunk = threadIdx.x % kChunksB, b_row = threadIdx.x / kChunksB;
  const Term term = strip[work.first_term + a_chunk * V];
  const int a_rows = strip.Reads(term) ? run.size : 0;
  const int b_rows = b_chunk * V < strip.width ? run.size : 0;
  const Site shift = kImages ? Tap(p.rows, term.tap).shift : Site{};
  const T* a_source =
      p.a.as<const T>() + term.input +
      (kImages ? run.first_image * p.rows.source_positions : run.first + a_row) * inputs;
  const T* b_source =
      p.b.as<const T>() + (run.first + b_row) * outputs + strip.first_output + b_chunk * V;

  // The sites of Shape::kThreads rows at a time.
  Site* sites = reinterpret_cast<Site*>(SharedMemory() + Shape::kBytes);
  Product::Multiply(CeilDiv(run.size, kDepth), [&](int step, auto a, auto b) {
    const int first = step * kDepth;
    if (kImages && first % Shape::kThreads == 0) {
      __syncthreads();
      sites[threadIdx.x] = run.FlatSite(first + threadIdx.x);
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < kDepth; i += Shape::kThreads / kChunksA) {
      char* target = a.Chunk(a_row + i, a_chunk);
      if constexpr (kImages) {
        const Site site = sites[first % Shape::kThreads + a_row + i];
        CopyAsync<true>(target,
                        a_source + uint64_t{site.position + shift.position} * uint32_t(inputs),
                        a_rows > 0 && Inside(p.rows, site, shift));
      } else {
        CopyAsync(target, a_source, first + a_row + i < a_rows);
        a_source += int64_t{Shape::kThreads / kChunksA} * inputs;
      }
    }
#pragma unroll
    for (int i = 0; i < kDepth; i += Shape::kThreads / kChunksB) {
      if (kDepth * kChunksB < Shape::kThreads && b_row >= kDepth) break;
      CopyAsync(b.Chunk(b_row + i, b_chunk), b_source + int64_t{i} * outputs,
                first + b_row + i < b_rows);
    }
    b_source += int64_t{kDepth} * outputs;
  });

  const int column = Product::template ResultColumn<4>();
  if (work.column + column >= p.lines.out_block) return;
  const int terms = min(Shape::kM, strip.depth - work.first_term);
  Product::template Results<4>(terms, [&](int row, auto& values) {
    const Term own = strip[work.first_term + row];
    WriteSampled<T>(p, work.part, own, own.weight + column,
                    strip.Reads(own) && column < strip.width, values);
  });
}

TFBS_SAMPLED_KERNELS(TFBS_DEFINE_KERNEL)

}  // namespace tfbs::cuda
