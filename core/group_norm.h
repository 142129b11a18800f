// The kernel arguments of group norm, and the step of it that both back ends share.
//
// It takes three steps. The first finds the moments of each channel over each run of positions. The
// second combines those for each group. The third normalises x.
#ifndef TFBS_CORE_GROUP_NORM_H_
#define TFBS_CORE_GROUP_NORM_H_

#include "core/types.h"

namespace tfbs {

// x is [batch, positions, channels]. A group is `channels / groups` neighbouring channels of one
// image, at all its positions.
struct GroupNormArgs {
  static constexpr int kRunPositions = 512;

  int64_t batch, positions, channels, groups;
  float epsilon;
  Activation activation;
  Input x;
  Input gain, offset;  // float32, for each channel
  Output y;

  TFBS_INLINE int64_t runs() const { return CeilDiv(positions, kRunPositions); }
  TFBS_INLINE int PositionsIn(int64_t run) const {
    const int64_t left = positions - run * kRunPositions;
    return left < kRunPositions ? left : kRunPositions;
  }
};

// The arguments, with what the steps hand on.
struct GroupNormJob {
  GroupNormArgs args;
  // [batch, runs, channels]: each run's mean, and its sum of squared distances from that.
  float *run_means, *run_squares;
  // [batch, channels]: y = activation((x - mean) * scale + offset)
  float *means, *scales;

  template <class Workspace>
  static GroupNormJob In(Workspace& workspace, const GroupNormArgs& args) {
    const auto take = [&](int64_t rows) {
      return workspace.template Take<float>(args.batch * rows * args.channels);
    };
    return {args, take(args.runs()), take(args.runs()), take(1), take(1)};
  }

  // The second step, for one group. `index` counts the groups of all images.
  template <class InverseRoot>
  TFBS_INLINE void Combine(int64_t index, InverseRoot inverse_root) const {
    const int64_t width = args.channels / args.groups, image = index / args.groups;
    const int64_t channel = index % args.groups * width;
    const int64_t first = image * args.runs() * args.channels + channel;
    // Distances from one run's mean are small even where the values are large.
    const float origin = run_means[first];
    const float mean = origin + Average(first, [&](int64_t i, float count) {
                         return count * (run_means[i] - origin);
                       });
    const float variance = Average(first, [&](int64_t i, float count) {
      const float distance = run_means[i] - mean;
      return run_squares[i] + count * distance * distance;
    });
    const float inverse_spread = inverse_root(variance + args.epsilon);
    TFBS_ROLLED
    for (int64_t i = 0; i < width; ++i) {
      means[index * width + i] = mean;
      scales[index * width + i] = inverse_spread * args.gain.as<const float>()[channel + i];
    }
  }

 private:
  // The sum of term(index, positions) over a group's runs and channels, for each of its elements.
  template <class Term>
  TFBS_INLINE float Average(int64_t first, Term term) const {
    constexpr int kRunsAtATime = 32;  // One long sum would lose digits.
    const int64_t width = args.channels / args.groups, runs = args.runs();
    float total = 0, sum = 0;
    TFBS_ROLLED
    for (int64_t run = 0; run < runs; ++run, first += args.channels) {
      float of_run = 0;
      TFBS_ROLLED
      for (int64_t i = 0; i < width; ++i) of_run += term(first + i, args.PositionsIn(run));
      sum += of_run;
      if ((run + 1) % kRunsAtATime == 0) total += sum, sum = 0;
    }
    return (total + sum) / static_cast<float>(args.positions * width);
  }
};

}  // namespace tfbs

#endif  // TFBS_CORE_GROUP_NORM_H_
