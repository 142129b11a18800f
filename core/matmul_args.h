// Kernel arguments of the ops on block-sparse weights. Blocks are [num_blocks, rows, columns].
// The part of a block that overhangs the matrix may hold anything, and is zero in a result.
#ifndef TFBS_CORE_MATMUL_ARGS_H_
#define TFBS_CORE_MATMUL_ARGS_H_

#include "core/conv_args.h"
#include "core/types.h"

namespace tfbs {

// y = activation(x W + bias), or with W transposed.
struct MatmulArgs {
  const LayoutPlan* plan;
  bool transpose;
  Activation activation;
  int64_t rows;
  Input x, blocks;
  Input bias, gate;  // optional; a block whose gate is zero is not read
  Output y;
  Output preactivation;  // optional
};

// The layout's blocks of a^T b.
struct SampledMatmulArgs {
  const LayoutPlan* plan;
  int64_t rows;
  Input a, b;
  Output blocks;
};

// The gradient of activation(z + bias), on [outer, width, inner] with the bias along width.
struct EpilogueGradArgs {
  Activation activation;
  int64_t outer, width, inner;
  Input dy;
  Input saved;   // y or the preactivation for relu, the preactivation for gelu and silu
  Output dz;     // present with an activation
  Output dbias;  // optional; the sum of dz before it is rounded
};

// y = gain * w / sqrt(max(sum(w^2), epsilon)) for each output feature, on [taps, weights].
struct L2NormalizeArgs {
  Connections connections;
  int64_t taps;
  float epsilon;
  Input weights;
  Input gain;  // optional
  Output y;
};

struct L2NormalizeGradArgs {
  Connections connections;
  int64_t taps;
  float epsilon;
  Input dy, weights;
  Input gain;  // optional
  Output dweights;
  Output dgain;  // present with gain
};

// One kernel serves both: without dy, it writes y.
TFBS_INLINE L2NormalizeGradArgs WithoutDy(const L2NormalizeArgs& args) {
  return {args.connections, args.taps, args.epsilon, {}, args.weights, args.gain, args.y, {}};
}

}  // namespace tfbs

#endif  // TFBS_CORE_MATMUL_ARGS_H_
