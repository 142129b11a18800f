// Neighbouring threads take neighbouring channels, so that reads and writes are coalesced.
#include "cuda/kernels/activation.cuh"
#include "cuda/kernels/vector.cuh"
#include "cuda/kernels/windows.h"

namespace tfbs::cuda {

// The window of one output position.
struct WindowAt {
  static constexpr int64_t kOutside = -1;

  const ConvGeometry& geometry;
  int64_t image;
  int starts[3];

  TFBS_DEVICE WindowAt(const ConvGeometry& geometry, int64_t row) : geometry(geometry) {
    const int64_t positions = geometry.Volume(&ConvAxis::output);
    int position = row % positions;
    image = row / positions;
#pragma unroll
    for (int d = 2; d >= 0; --d) {
      const ConvAxis& axis = geometry.axes[d];
      starts[d] = position % axis.output * axis.stride - axis.pad;
      position /= axis.output;
    }
  }

  // The input position that a tap reads, counted over all images.
  TFBS_DEVICE int64_t Read(int tap) const {
    int64_t position = 0, volume = 1;
    bool is_inside = true;
#pragma unroll
    for (int d = 2; d >= 0; --d) {
      const ConvAxis& axis = geometry.axes[d];
      const int place = starts[d] + tap % axis.taps * axis.dilation;
      is_inside &= place >= 0 && place < axis.input;
      position += place * volume;
      volume *= axis.input;
      tap /= axis.taps;
    }
    return is_inside ? image * volume + position : kOutside;
  }
};

TFBS_DEVICE int64_t OwnElement() { return int64_t{blockIdx.x} * kHelperThreads + threadIdx.x; }

template <class T>
TFBS_DEVICE void TakePatches(const PatchesParameters& p) {
  const int64_t id = OwnElement(), taps = p.geometry.taps();
  if (id >= p.rows * taps * p.channels) return;
  const int64_t channel = id % p.channels, row = id / p.channels / taps;
  const WindowAt window(p.geometry, p.first_row + row);
  const int64_t position = window.Read(id / p.channels % taps);
  float value = 0;
  if (position != WindowAt::kOutside) {
    value = LoadOne<T>(p.x, position * p.channels + channel);
    if (p.gains) value *= LoadOne<T>(p.gains, window.image * p.channels + channel);
  }
  StoreOne<T>(p.patches, id, value);
}

// Without slopes it changes nothing.
TFBS_DEVICE float LeakyRelu(float x, Input slopes, int64_t channel) {
  return !slopes || x > 0 ? x : x * slopes.as<const float>()[channel];
}

template <class T>
TFBS_DEVICE void ConvEpilogue(const ConvEpilogueParameters& p) {
  const int64_t id = OwnElement();
  if (id >= p.size) return;
  float value[1] = {LoadOne<T>({p.y.data, p.y.dtype}, id)};
  if (p.residual) value[0] += LoadOne<T>(p.residual, id);
  Activate(p.activation, value);
  StoreOne<T>(p.y, id, LeakyRelu(value[0], p.slopes, id % p.channels));
}

template <class T>
TFBS_DEVICE void TakeFromParts(const ConcatArgs& p) {
  const int64_t id = OwnElement();
  if (id >= p.positions * p.channels) return;
  int64_t channel = id % p.channels;
#pragma unroll
  for (int i = 0; i < ConcatArgs::kMostParts; ++i) {
    const ConcatArgs::Part& part = p.parts[i];
    if (channel >= 0 && channel < part.channels) {
      p.y.as<T>()[id] = part.x.as<const T>()[id / p.channels * part.channels + channel];
    }
    channel -= part.channels;
  }
}

template <class T>
TFBS_DEVICE void Channelwise(const ChannelwiseArgs& p) {
  constexpr int kRunTaps = 256;  // are summed first, since one long sum would lose digits
  const int64_t id = OwnElement(), channel = id % p.channels;
  if (id >= p.geometry.batch * p.geometry.Volume(&ConvAxis::output) * p.channels) return;
  const WindowAt window(p.geometry, id / p.channels);
  const int taps = p.geometry.taps();
  float total = 0, sum = 0, largest = __uint_as_float(0xFF800000);
  int count = 0;
  TFBS_ROLLED
  for (int tap = 0; tap < taps; ++tap) {
    const int64_t position = window.Read(tap);
    const bool is_inside = position != WindowAt::kOutside;
    if (!is_inside && p.skips_padding) continue;
    const float x = is_inside ? LoadOne<T>(p.x, position * p.channels + channel) : 0;
    sum += p.filters ? x * LoadOne<T>(p.filters, tap * p.channels + channel) : x;
    largest = x > largest || x != x ? x : largest;
    if (++count % kRunTaps == 0) total += sum, sum = 0;
  }
  float value[1] = {total + sum};
  if (p.reduction == Reduction::kMax) {
    value[0] = largest;
  } else if (p.reduction != Reduction::kWeightedSum) {
    value[0] /= count;
  }
  if (p.bias) value[0] += LoadOne<T>(p.bias, channel);
  Activate(p.activation, value);
  StoreOne<T>(p.y, id, LeakyRelu(value[0], p.slopes, channel));
}

// The three steps of group norm, which core/group_norm.h describes.
template <class T>
TFBS_DEVICE void FindRunMoments(const GroupNormJob& job) {
  const GroupNormArgs& p = job.args;
  const int64_t id = OwnElement(), run = id / p.channels % p.runs();
  const int64_t image = id / p.channels / p.runs();
  if (image >= p.batch) return;
  const int64_t first =
      (image * p.positions + run * GroupNormArgs::kRunPositions) * p.channels + id % p.channels;
  const int count = p.PositionsIn(run);
  float rough_mean = 0, sum = 0, sum_of_squares = 0;
  TFBS_ROLLED
  for (int i = 0; i < count; ++i) rough_mean += LoadOne<T>(p.x, first + i * p.channels);
  rough_mean /= count;
  // The second sweep also finds the rounding error of the first.
  TFBS_ROLLED
  for (int i = 0; i < count; ++i) {
    const float distance = LoadOne<T>(p.x, first + i * p.channels) - rough_mean;
    sum += distance;
    sum_of_squares += distance * distance;
  }
  const float error = sum / count;
  job.run_means[id] = rough_mean + error;
  job.run_squares[id] = Relu(sum_of_squares - error * sum);
}

TFBS_DEVICE void CombineGroup(const GroupNormJob& job) {
  if (OwnElement() >= job.args.batch * job.args.groups) return;
  job.Combine(OwnElement(), [](float x) { return rsqrtf(x); });
}

template <class T>
TFBS_DEVICE void NormalizeGroups(const GroupNormJob& job) {
  const GroupNormArgs& p = job.args;
  const int64_t id = OwnElement(), channel = id % p.channels, image = id / p.channels / p.positions;
  if (image >= p.batch) return;
  const int64_t own = image * p.channels + channel;
  float value[1] = {(LoadOne<T>(p.x, id) - job.means[own]) * job.scales[own] +
                    p.offset.as<const float>()[channel]};
  Activate(p.activation, value);
  StoreOne<T>(p.y, id, value[0]);
}

TFBS_WINDOWS_KERNELS(TFBS_DEFINE_KERNEL)

}  // namespace tfbs::cuda
