// Depthwise convolution and pooling. The lanes run along the channels, and a table says where each
// tap of a few positions reads, so that borders, strides and dilations need no code of their own.
#include "cpu/kernels/activation.h"
#include "cpu/kernels/build.h"
#include "cpu/kernels/window_walk.h"

namespace tfbs::cpu::TFBS_ISA {
namespace {

constexpr int kPositions = ChannelwiseJob::kPositions;

template <class T, Reduction kReduction>
class ChannelwiseTask {
 public:
  ChannelwiseTask(const ChannelwiseJob& job, int worker)
      : job_(job),
        args_(job.args),
        taps_(job.args.geometry.taps()),
        sources_(reinterpret_cast<const T**>(job.sources.of(worker))) {}

  TFBS_LOOP void Run(int64_t begin, int64_t end) {
    const int64_t channels = args_.channels;
    WindowWalk walk(job_.window, begin);
    for (int64_t first = begin; first < end; first += kPositions) {
      const int count = Min<int64_t>(kPositions, end - first);
      FindSources(walk, count);
      T* const y = args_.y.as<T>() + first * channels;
      int64_t c = 0;
      for (; c + 2 * kLanes <= channels; c += 2 * kLanes) Reduce<2>(c, Full{}, count, y);
      for (; c < channels; c += kLanes) Reduce<1>(c, Lanes(channels - c), count, y);
    }
  }

 private:
  // Fills the table of what each tap of the next positions reads. Positions past `count` repeat the
  // last one.
  void FindSources(WindowWalk& walk, int count) {
    const int64_t channels = args_.channels;
    const int64_t image_size = args_.geometry.Volume(&ConvAxis::input) * channels;
    const T* const zeros = static_cast<const T*>(job_.zeros);
    if (count == kPositions && walk.AreInside(kPositions)) {
      const T* const image = args_.x.as<const T>() + walk.image() * image_size;
      const int64_t step = args_.geometry.axes[2].stride * channels;
      for (int64_t tap = 0; tap < taps_; ++tap) {
        const T* const first = image + walk.Position(tap) * channels;
#pragma GCC unroll 6
        for (int i = 0; i < kPositions; ++i) sources_[tap * kPositions + i] = first + i * step;
      }
      for (int i = 0; i < kPositions; ++i, walk.Next()) divisors_[i] = taps_;
      return;
    }
    for (int i = 0; i < kPositions; ++i) {
      const T* const image = args_.x.as<const T>() + walk.image() * image_size;
      const T** const own = sources_ + i;
      const T* real = zeros;  // what the last tap inside the image reads
      int64_t inside = 0;
      walk.ForTaps([&](int64_t tap, int64_t position) {
        if (position == WindowWalk::kOutside) {
          own[tap * kPositions] = zeros;
        } else {
          own[tap * kPositions] = real = image + position * channels;
          ++inside;
        }
      });
      divisors_[i] = kReduction == Reduction::kMean ? (args_.skips_padding ? inside : taps_) : 1;
      // A maximum leaves the padding out by reading a real position again in its place.
      if (kReduction == Reduction::kMax && args_.skips_padding && inside < taps_) {
        for (int64_t tap = 0; tap < taps_; ++tap) {
          if (own[tap * kPositions] == zeros) own[tap * kPositions] = real;
        }
      }
      if (i + 1 < count || i + 1 == kPositions) walk.Next();
    }
  }

  template <int kVectors, class Count>
  void Reduce(int64_t channel, Count lanes, int count, T* y) const {
    const int64_t channels = args_.channels;
    Vec results[kPositions][kVectors];
#pragma GCC unroll 2
    for (int v = 0; v < kVectors; ++v) {
      Vec start = kReduction == Reduction::kMax ? Splat(-__builtin_inff()) : Vec{};
      if (args_.bias) start = Load(args_.bias, channel + v * kLanes, lanes);
#pragma GCC unroll 6
      for (int i = 0; i < kPositions; ++i) results[i][v] = start;
    }
    const T* const* sources = sources_;
    for (int64_t tap = 0, at = channel; tap < taps_; ++tap, at += channels, sources += kPositions) {
      Vec weights[kVectors] = {};
#pragma GCC unroll 2
      for (int v = 0; kReduction == Reduction::kWeightedSum && v < kVectors; ++v) {
        weights[v] = Load(args_.filters.as<const T>() + at + v * kLanes, lanes);
      }
#pragma GCC unroll 12
      for (int j = 0; j < kPositions * kVectors; ++j) {
        const int i = j / kVectors, v = j % kVectors;
        results[i][v] =
            Combine(Load(sources[i] + channel + v * kLanes, lanes), weights[v], results[i][v]);
      }
    }
    // A copy, since the loop below would keep the results out of the registers.
    Vec finished[kPositions][kVectors];
#pragma GCC unroll 12
    for (int j = 0; j < kPositions * kVectors; ++j) {
      const int i = j / kVectors, v = j % kVectors;
      finished[i][v] =
          kReduction == Reduction::kMean ? results[i][v] / divisors_[i] : results[i][v];
    }
    for (int v = 0; kReduction == Reduction::kWeightedSum && args_.slopes && v < kVectors; ++v) {
      const Vec slope = Load(args_.slopes.as<const float>() + channel + v * kLanes, lanes);
      for (int i = 0; i < kPositions; ++i) finished[i][v] = LeakyRelu(finished[i][v], slope);
    }
    const auto write = [&](auto activate) {
      for (int i = 0; i < count; ++i) {
#pragma GCC unroll 2
        for (int v = 0; v < kVectors; ++v) {
          Store(y + i * channels + channel + v * kLanes, activate(finished[i][v]), lanes);
        }
      }
    };
    WithActivation(kReduction == Reduction::kWeightedSum ? args_.activation : Activation::kNone,
                   write);
  }

  static Vec Combine(Vec x, Vec weight, Vec result) {
    if (kReduction == Reduction::kWeightedSum) return Fma(x, weight, result);
    if (kReduction == Reduction::kMean) return result + x;
    return x > result || x != x ? x : result;  // NaN passes
  }

  const ChannelwiseJob& job_;
  const ChannelwiseArgs args_;
  const int64_t taps_;
  const T** const sources_;
  float divisors_[kPositions];  // the number of taps in each mean
};

// Sums runs of positions first, since one long sum would lose digits.
template <class T, class Count>
TFBS_LOOP void MeanOfImage(const T* x, int64_t positions, int64_t channels, Count lanes, T* y) {
  constexpr int kVectors = std::is_same_v<Count, Full> ? ChannelwiseJob::kMeanChannels / kLanes : 1;
  constexpr int64_t kRunPositions = 256;
  Vec totals[kVectors] = {};
  for (int64_t first = 0; first < positions; first += kRunPositions) {
    Vec sums[kVectors] = {};
    for (int64_t i = first; i < Min(first + kRunPositions, positions); ++i) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) sums[v] += Load(x + i * channels + v * kLanes, lanes);
    }
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) totals[v] += sums[v];
  }
  for (int v = 0; v < kVectors; ++v) {
    Store(y + v * kLanes, totals[v] / static_cast<float>(positions), lanes);
  }
}

}  // namespace

void Channelwise(const ChannelwiseJob& job, int64_t task, int worker) {
  const int64_t begin = task * job.task_positions,
                end = Min(begin + job.task_positions, job.positions);
  WithType(job.args.x.dtype, [&](auto type) {
    using T = decltype(type);
    if (job.args.reduction == Reduction::kWeightedSum) {
      ChannelwiseTask<T, Reduction::kWeightedSum>(job, worker).Run(begin, end);
    } else if (job.args.reduction == Reduction::kMax) {
      ChannelwiseTask<T, Reduction::kMax>(job, worker).Run(begin, end);
    } else {
      ChannelwiseTask<T, Reduction::kMean>(job, worker).Run(begin, end);
    }
  });
}

void ImageMean(const ChannelwiseJob& job, int64_t task, int) {
  constexpr int kChannels = ChannelwiseJob::kMeanChannels;
  const int64_t channels = job.args.channels, parts = CeilDiv(channels, kChannels);
  const int64_t positions = job.args.geometry.Volume(&ConvAxis::input);
  const int64_t image = task / parts, first = task % parts * kChannels;
  WithType(job.args.x.dtype, [&](auto type) {
    const auto* x = job.args.x.as<const decltype(type)>() + image * positions * channels;
    auto* y = job.args.y.as<decltype(type)>() + image * channels;
    if (first + kChannels <= channels) {
      return MeanOfImage(x + first, positions, channels, Full{}, y + first);
    }
    for (int64_t c = first; c < channels; c += kLanes) {
      MeanOfImage(x + c, positions, channels, Lanes(channels - c), y + c);
    }
  });
}

}  // namespace tfbs::cpu::TFBS_ISA
