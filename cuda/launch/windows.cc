// Packed convolution, as a packed product on copies of its rows; and the other ops on images.
#include "cuda/kernels/windows.h"

#include <algorithm>

#include "core/layout_plan.h"
#include "cuda/launch/launchers.h"

namespace tfbs::cuda {
namespace {

LaunchConfig ForEachElement(const char* kernel, DType dtype, int64_t elements) {
  return {std::string(kernel) + Suffix(dtype), CeilDiv(elements, kHelperThreads), kHelperThreads};
}

// The rows are copied in batches, which take about as much memory as the images.
struct PatchBatches {
  static constexpr int64_t kFewestRows = 256;

  const PackedConvArgs& args;
  int64_t inputs, outputs, size;
  Output patches;

  PatchBatches(const PackedConvArgs& args, Workspace& workspace)
      : args(args),
        inputs(args.product.weights.index->inputs()),
        outputs(args.product.weights.index->outputs()),
        size(args.product.rows) {
    if (args.IsProduct()) return;
    const ConvGeometry& geometry = args.geometry;
    const int64_t images =
        geometry.batch * geometry.Volume(&ConvAxis::input) * args.channels + size * outputs;
    size = std::min(size, std::max(kFewestRows, images / (inputs + 1)));
    const DType dtype = args.product.x.dtype;
    patches = {workspace.Take<char>(size * inputs * SizeOf(dtype)), dtype};
  }

  // Of the batch that starts at this row. A residual comes between it and the activation.
  MatmulArgs Product(int64_t first) const {
    MatmulArgs product = args.product;
    product.rows = std::min(size, product.rows - first);
    if (patches) product.x.data = patches.data;
    if (product.y.data)
      product.y.data = product.y.as<char>() + first * outputs * SizeOf(product.y.dtype);
    if (args.residual) product.activation = Activation::kNone;
    return product;
  }
};

}  // namespace

void Reserve(const PackedConvArgs& args, Workspace& workspace) {
  if (args.product.rows == 0) return;
  const PatchBatches batches(args, workspace);
  // The last batch is smaller, and so may be cut into more segments.
  Workspace for_last = workspace;
  Reserve(batches.Product((args.product.rows - 1) / batches.size * batches.size), for_last);
  Reserve(batches.Product(0), workspace);
  if (for_last.bytes() > workspace.bytes()) workspace = for_last;
}

Status Launch(const PackedConvArgs& args, Workspace workspace, const Queue& queue) {
  const PatchBatches batches(args, workspace);
  const MatmulArgs& whole = args.product;
  for (int64_t first = 0; first < whole.rows; first += batches.size) {
    const MatmulArgs product = batches.Product(first);
    if (batches.patches) {
      TFBS_RETURN_IF_ERROR(
          queue.Launch(ForEachElement("patches_", whole.x.dtype, product.rows * batches.inputs),
                       PatchesParameters{args.geometry, args.channels, first, product.rows, whole.x,
                                         args.gains, batches.patches}));
    }
    TFBS_RETURN_IF_ERROR(Launch(product, workspace, queue));
  }
  if (!args.residual && !args.slopes) return {};
  const int64_t size = whole.rows * batches.outputs;
  return queue.Launch(ForEachElement("image_epilogue_", whole.y.dtype, size),
                      ConvEpilogueParameters{size, batches.outputs, whole.activation, args.residual,
                                             args.slopes, whole.y});
}

void Reserve(const ChannelwiseArgs&, Workspace&) {}

Status Launch(const ChannelwiseArgs& args, Workspace, const Queue& queue) {
  const int64_t size =
      args.geometry.batch * args.geometry.Volume(&ConvAxis::output) * args.channels;
  return queue.Launch(ForEachElement("channelwise_", args.x.dtype, size), args);
}

void Reserve(const ExpandedDepthwiseArgs& args, Workspace& workspace) {
  Reserve(args.Through(workspace.Take<char>(args.ExpandedBytes())).expansion, workspace);
}

Status Launch(const ExpandedDepthwiseArgs& args, Workspace workspace, const Queue& queue) {
  const ExpandedDepthwiseArgs whole = args.Through(workspace.Take<char>(args.ExpandedBytes()));
  TFBS_RETURN_IF_ERROR(Launch(whole.expansion, workspace, queue));
  return Launch(whole.depthwise, workspace, queue);
}

void Reserve(const ConcatArgs&, Workspace&) {}

Status Launch(const ConcatArgs& args, Workspace, const Queue& queue) {
  return queue.Launch(ForEachElement("concat_", args.y.dtype, args.positions * args.channels),
                      args);
}

void Reserve(const GroupNormArgs& args, Workspace& workspace) { GroupNormJob::In(workspace, args); }

Status Launch(const GroupNormArgs& args, Workspace workspace, const Queue& queue) {
  if (args.positions == 0) return {};
  const GroupNormJob job = GroupNormJob::In(workspace, args);
  const auto launch = [&](const char* kernel, int64_t threads_of_image) {
    return queue.Launch(ForEachElement(kernel, args.x.dtype, args.batch * threads_of_image), job);
  };
  TFBS_RETURN_IF_ERROR(launch("group_moments_", args.runs() * args.channels));
  TFBS_RETURN_IF_ERROR(launch("group_combine_", args.groups));
  return launch("group_normalize_", args.positions * args.channels);
}

}  // namespace tfbs::cuda
