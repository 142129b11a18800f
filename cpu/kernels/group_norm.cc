// The first and the last step of group norm (core/group_norm.h), with the lanes along the channels.
#include "cpu/kernels/activation.h"
#include "cpu/kernels/build.h"

namespace tfbs::cpu::TFBS_ISA {
namespace {

// The part of x that a task takes: some channels of one run of positions.
struct RunSlice {
  TFBS_INLINE RunSlice(const GroupNormArgs& args, int64_t task) : stride(args.channels) {
    const int64_t slices = CeilDiv(args.channels, kGroupNormChannels);
    const int64_t run = task / slices % args.runs(), image = task / slices / args.runs();
    channel = task % slices * kGroupNormChannels;
    channels = Min<int64_t>(kGroupNormChannels, args.channels - channel);
    positions = args.PositionsIn(run);
    in_x = (image * args.positions + run * GroupNormArgs::kRunPositions) * stride + channel;
    in_runs = task / slices * stride + channel;
    in_images = image * stride + channel;
  }

  // Calls visit(first channel, vectors, lanes), with as many vectors at a time as it can.
  template <class Visit>
  TFBS_INLINE void ForChannels(Visit visit) const {
    int first = 0;
    for (; first + 4 * kLanes <= channels; first += 4 * kLanes) visit(first, Vectors<4>{}, Full{});
    for (; first + 2 * kLanes <= channels; first += 2 * kLanes) visit(first, Vectors<2>{}, Full{});
    for (; first < channels; first += kLanes) visit(first, Vectors<1>{}, Lanes(channels - first));
  }

  template <int kCount>
  struct Vectors {
    static constexpr int kValue = kCount;
  };

  int64_t stride, channel;
  int channels, positions;
  int64_t in_x, in_runs, in_images;  // where it starts in each kind of array
};

template <int kVectors, class T, class Count>
TFBS_LOOP void FindMoments(const RunSlice& slice, const T* x, Count lanes, float* means,
                           float* squares) {
  const float count = slice.positions;
  const auto for_each = [&](auto visit) {
    for (int64_t i = 0; i < slice.positions; ++i) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) visit(v, Load(x + i * slice.stride + v * kLanes, lanes));
    }
  };
  Vec rough_means[kVectors] = {}, sums[kVectors] = {}, sums_of_squares[kVectors] = {};
  for_each([&](int v, Vec value) { rough_means[v] += value; });
  for (Vec& mean : rough_means) mean /= count;
  // The second sweep also finds the rounding error of the first.
  for_each([&](int v, Vec value) {
    const Vec distance = value - rough_means[v];
    sums[v] += distance;
    sums_of_squares[v] = Fma(distance, distance, sums_of_squares[v]);
  });
  for (int v = 0; v < kVectors; ++v) {
    const Vec error = sums[v] / count;
    Store(means + v * kLanes, rough_means[v] + error, lanes);
    Store(squares + v * kLanes, AtLeast(sums_of_squares[v] - error * sums[v], Vec{}), lanes);
  }
}

template <class T>
TFBS_LOOP void NormalizeSlice(const GroupNormJob& job, const RunSlice& slice) {
  const float *const means = job.means + slice.in_images, *const scales =
                                                              job.scales + slice.in_images;
  const float* const offsets = job.args.offset.as<const float>() + slice.channel;
  const T* x = job.args.x.as<const T>() + slice.in_x;
  T* y = job.args.y.as<T>() + slice.in_x;
  const int64_t stride = slice.stride, channels = slice.channels;
  WithActivation(job.args.activation, [&](auto activate) {
    for (int left = slice.positions; left > 0; --left, x += stride, y += stride) {
      ForVectors(channels, [&](int64_t i, auto n) {
        const Vec distance = Load(x + i, n) - Load(means + i, n);
        Store(y + i, activate(Fma(distance, Load(scales + i, n), Load(offsets + i, n))), n);
      });
    }
  });
}

}  // namespace

void RunMoments(const GroupNormJob& job, int64_t task, int) {
  const RunSlice slice(job.args, task);
  WithType(job.args.x.dtype, [&](auto type) {
    slice.ForChannels([&](int first, auto vectors, auto lanes) {
      const int64_t at = slice.in_runs + first;
      FindMoments<decltype(vectors)::kValue>(
          slice, job.args.x.as<const decltype(type)>() + slice.in_x + first, lanes,
          job.run_means + at, job.run_squares + at);
    });
  });
}

void NormalizeRun(const GroupNormJob& job, int64_t task, int) {
  WithType(job.args.x.dtype,
           [&](auto type) { NormalizeSlice<decltype(type)>(job, RunSlice(job.args, task)); });
}

}  // namespace tfbs::cpu::TFBS_ISA
