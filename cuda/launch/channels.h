// Channels-first images can only be gathered, which is many times slower than copying 16 bytes at
// a time. So large ones go through the workspace with their channels last.
#ifndef TFBS_CUDA_LAUNCH_CHANNELS_H_
#define TFBS_CUDA_LAUNCH_CHANNELS_H_

#include "core/connections.h"
#include "core/workspace.h"
#include "cuda/kernels/columns.h"
#include "cuda/launch/queue.h"

namespace tfbs::cuda {

inline bool MovesChannels(const Connections& connections, const ConvGeometry& geometry,
                          DType dtype) {
  constexpr int64_t kFewestPositions = shapes::tall32::kM;
  if (!geometry.channels_first || !connections.layout) return false;
  const BlockLines& lines = connections.layout->lines(false);
  const int vector = 16 / SizeOf(dtype);
  return geometry.batch * geometry.Volume(&ConvAxis::output) >= kFewestPositions &&
         lines.inputs % vector == 0 && lines.outputs % vector == 0 &&
         lines.in_block % vector == 0 && lines.out_block % vector == 0;
}

// The copy of one tensor, which may be absent.
class ChannelsLast {
 public:
  // `is_input` says on which side of the convolution it lies.
  template <class Void>
  ChannelsLast(const Array<Void>& images, const Connections& connections,
               const ConvGeometry& geometry, bool is_input, Workspace& workspace)
      : batch_(geometry.batch),
        channels_(is_input ? Inputs(connections) : Outputs(connections)),
        positions_(geometry.Volume(is_input ? &ConvAxis::input : &ConvAxis::output)),
        copy_{nullptr, images.dtype} {
    if (images)
      copy_.data = workspace.Take<char>(batch_ * channels_ * positions_ * SizeOf(images.dtype));
  }

  Input input() const { return {copy_.data, copy_.dtype}; }
  Output output() const { return copy_; }

  Status Read(const Input& images, const Queue& queue) const {
    return Transpose(images, copy_, channels_, positions_, queue);
  }
  Status Write(const Output& images, const Queue& queue) const {
    return images ? Transpose(input(), images, positions_, channels_, queue) : Status();
  }

 private:
  Status Transpose(const Input& from, const Output& to, int64_t rows, int64_t columns,
                   const Queue& queue) const {
    const int64_t blocks =
        batch_ * CeilDiv(rows, kTransposeSide) * CeilDiv(columns, kTransposeSide);
    return queue.Launch({"transpose_" + std::to_string(8 * SizeOf(from.dtype)), blocks,
                         kColumnThreads, kTransposeBytes},
                        TransposeParameters{from, to, rows, columns});
  }

  int64_t batch_, channels_, positions_;
  Output copy_;
};

}  // namespace tfbs::cuda

#endif  // TFBS_CUDA_LAUNCH_CHANNELS_H_
