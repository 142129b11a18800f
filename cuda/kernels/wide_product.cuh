// Matmul and convolution for blocks and channels-last data that can be copied 16 bytes at a time.
// A line's blocks are joined end to end along the depth, so small blocks fill a tile too.
#ifndef TFBS_CUDA_KERNELS_WIDE_PRODUCT_CUH_
#define TFBS_CUDA_KERNELS_WIDE_PRODUCT_CUH_

#include "cuda/kernels/epilogue.cuh"

namespace tfbs::cuda {

template <class T, bool kTensorCores, class Shape, bool kTranspose, bool kImages>
TFBS_DEVICE void WideProduct(const ProductParameters& p) {
  using Product = Tile<T, kTensorCores, Shape, true, kTranspose>;
  // The depth of a step is kSlots chunks. A thread keeps to one slot of x and one of the weights.
  constexpr int kSlots = Product::A::kChunks, kPerSlot = Shape::kThreads / kSlots, V = kWide<T>;
  const ProductWork<Shape> work(p);
  const BlockStrip<kImages> strip(p.lines, p.rows, work.segment, work.column);
  if (strip.width <= 0 || work.rows.size <= 0) return;
  const RowRun run(p.rows, work.rows.first, work.rows.size);
  const int x_slot = threadIdx.x % kSlots, x_row = threadIdx.x / kSlots;
  const int w_slot = kTranspose ? x_slot : threadIdx.x / kPerSlot;
  const int w_rank = kTranspose ? x_row : threadIdx.x % kPerSlot;
  auto x_next = strip.Request(x_slot * V), w_next = strip.Request(w_slot * V);

  const int inputs = p.lines.inputs;
  Site* sites = reinterpret_cast<Site*>(SharedMemory() + Shape::kBytes);
  const T* x = p.x.as<const T>() +
               (kImages ? run.first_image * p.rows.source_positions : run.first + x_row) * inputs;
  if constexpr (kImages) {
    for (int row = threadIdx.x; row < Shape::kM; row += Shape::kThreads) {
      sites[row] = run.FlatSite(row);
    }
    __syncthreads();
  }

  Product::Multiply(CeilDiv(strip.depth, Product::kDepth), [&](int step, auto a, auto b) {
    const Term x_term = strip.Resolve(x_next), w_term = strip.Resolve(w_next);
    x_next = strip.Request((step + 1) * Product::kDepth + x_slot * V);
    w_next = strip.Request((step + 1) * Product::kDepth + w_slot * V);

    const bool reads = strip.Reads(x_term);
    const T* source = x + x_term.input;
    const Site shift = kImages ? Tap(p.rows, x_term.tap).shift : Site{};
#pragma unroll
    for (int i = 0; i < Shape::kM; i += kPerSlot) {
      char* target = a.Chunk(x_row, x_slot) + i * kSlots * 16;
      if constexpr (kImages) {
        const Site site = sites[x_row + i];
        const T* from = source + uint64_t{site.position + shift.position} * uint32_t(inputs);
        // The next taps read nearly the same rows.
        CopyAsync<true>(target, from, reads && Inside(p.rows, site, shift));
      } else {
        CopyAsync(target, source, reads && x_row + i < run.size);
        source += int64_t{kPerSlot} * inputs;
      }
    }

    const T* weights = p.weights.as<const T>() + w_term.weight;
    weights += (kImages ? Tap(p.rows, w_term.tap).index : work.rows.group) * p.lines.weights;
#pragma unroll
    for (int i = 0; i < Shape::kN; i += kPerSlot) {
      // A slot holds kN chunks: one of each column, or V rows of kN / V.
      const int n = w_rank + i;
      if (Shape::kN < kPerSlot && n >= Shape::kN) break;
      if constexpr (kTranspose) {
        CopyAsync(b.Chunk(n, w_slot), weights + n * p.lines.output_stride,
                  strip.Reads(w_term) && n < strip.width);
      } else {
        const int row = n / (Shape::kN / V), chunk = n % (Shape::kN / V);
        CopyAsync(b.Chunk(w_slot * V + row, chunk),
                  weights + (row * p.lines.input_stride + chunk * V),
                  strip.Reads(w_term) && chunk * V < strip.width);
      }
    }
  });

  const auto output = [&](int column) {
    return column < strip.width ? strip.first_output + column : -1;
  };
  if (p.wide_stores) {
    WriteProduct<T, Product, 4, kImages>(p, work, run, output(Product::template ResultColumn<4>()));
  } else {
    WriteProduct<T, Product, 1, kImages>(p, work, run, output(Product::template ResultColumn<1>()));
  }
}

}  // namespace tfbs::cuda

#endif  // TFBS_CUDA_KERNELS_WIDE_PRODUCT_CUH_
