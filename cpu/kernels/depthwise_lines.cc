// float32 depthwise convolution with the usual filters: 3, 5 or 7 taps on the last axis, at a
// stride of 1 or 2. Neighbours on a line share their inputs, so each is loaded once for all that
// read it.
#include "cpu/kernels/activation.h"
#include "cpu/kernels/build.h"
#include "cpu/kernels/image_parts.h"
#include "cpu/kernels/window_walk.h"

namespace tfbs::cpu::TFBS_ISA {
namespace {

template <int kTaps, int kStride>
class DepthwiseLineTask {
  static constexpr int kOutputs = 8;  // as many sums as hide an FMA's latency on two ports
  static constexpr int kInputs = (kOutputs - 1) * kStride + kTaps;

 public:
  DepthwiseLineTask(const ChannelwiseJob& job, const ImagePart& x, int worker)
      : job_(job),
        x_(x),
        channels_(job.args.channels),
        lines_(reinterpret_cast<const float**>(job.sources.of(worker))),
        clamp_(job.args.activation) {}

  TFBS_LOOP void Run(int64_t begin, int64_t end) {
    const ChannelwiseArgs& args = job_.args;
    const int64_t image_size = args.geometry.Volume(&ConvAxis::input), channel = x_.first_channel;
    WindowWalk walk(job_.window, begin);
    for (int64_t first = begin; first < end;) {
      const int count = Min(Min<int64_t>(kOutputs, end - first), walk.LeftInLine());
      // Of the inputs on a line, those from `skipped` to `reached` exist and are needed.
      const int skipped = Min<int64_t>(Max<int64_t>(-walk.start(), 0), kInputs);
      const int64_t inside = Max<int64_t>(args.geometry.axes[2].input - walk.start(), 0);
      const int reached = Min<int64_t>((count - 1) * kStride + kTaps, inside);
      const uint32_t before_reached = (1u << reached) - 1;
      const uint32_t present = (before_reached >> skipped) << skipped;  // a bit for each of those
      const float** line = lines_;
      walk.ForLines([&](int64_t tap, int64_t position) {
        if (!present) return;
        *line++ = x_.data + x_.Index(walk.image() * image_size + position + skipped, channel);
        *line++ = args.filters.as<const float>() + tap * channels_ + channel;
      });
      float* const y = args.y.as<float>() + first * channels_ + channel;
      const auto convolve = [&](auto is_whole) {
        ForVectors(x_.channels, [&](int64_t i, auto lanes) {
          Convolve<is_whole>(i, lanes, line, present, count, y);
        });
      };
      if (present == (1u << kInputs) - 1) {
        convolve(std::true_type{});
      } else {
        convolve(std::false_type{});
      }
      ActivateAfterClamp(clamp_, args.slopes, channel, y, x_.channels, count, channels_);
      first += count;
      for (int i = 0; i < count; ++i) walk.Next();
    }
  }

 private:
  // One vector of the part's channels for `count` neighbouring outputs. With kWhole, every input is
  // present.
  template <bool kWhole, class Count>
  void Convolve(int64_t channel, Count lanes, const float* const* end, uint32_t present, int count,
                float* y) const {
    const int64_t channels = channels_, x_step = x_.channels;
    const float* const bias = job_.args.bias.as<const float>();
    Vec sums[kOutputs];
#pragma GCC unroll 8
    for (Vec& sum : sums) sum = bias ? Load(bias + x_.first_channel + channel, lanes) : Vec{};
    for (const float* const* line = lines_; line != end; line += 2) {
      Vec weights[kTaps];
#pragma GCC unroll 7
      for (int tap = 0; tap < kTaps; ++tap) {
        weights[tap] = Load(line[1] + tap * channels + channel, lanes);
      }
      const float* x = line[0] + channel;
#pragma GCC unroll 32
      for (int input = 0; input < kInputs; ++input) {
        if (!kWhole && !(present & (1u << input))) continue;
        const Vec value = Load(x, lanes);
        x += x_step;
        asm("" : "+r"(x));  // or each input's offset would take a register
#pragma GCC unroll 7
        for (int tap = 0; tap < kTaps; ++tap) {
          const int output = (input - tap) / kStride;
          if (input >= tap && (input - tap) % kStride == 0 && output < kOutputs) {
            sums[output] = Fma(value, weights[tap], sums[output]);
          }
        }
      }
    }
    const Vec least = Splat(clamp_.least), most = Splat(clamp_.most);
    y += channel;
#pragma GCC unroll 8
    for (int i = 0; i < kOutputs; ++i, y += channels) {
      if (kWhole || i < count) Store(y, Clamp(sums[i], least, most), lanes);
    }
  }

  const ChannelwiseJob& job_;
  const ImagePart x_;
  const int64_t channels_;
  const float** const lines_;  // for each line of taps in the image, its inputs and its weights
  const ActivationAsClamp clamp_;
};

template <int kTaps>
void RunDepthwiseLines(const ChannelwiseJob& job, const ImagePart& x, int64_t begin, int64_t end,
                       int worker) {
  job.args.geometry.axes[2].stride == 1
      ? DepthwiseLineTask<kTaps, 1>(job, x, worker).Run(begin, end)
      : DepthwiseLineTask<kTaps, 2>(job, x, worker).Run(begin, end);
}

}  // namespace

void DepthwiseLinesFrom(const ChannelwiseJob& job, const ImagePart& x, int64_t begin, int64_t end,
                        int worker) {
#if TFBS_LANES == 16
  if (job.slides) return Depthwise3x3From(job.args, x, begin, end);
#endif
  const int taps = job.args.geometry.axes[2].taps;
  (taps == 3   ? RunDepthwiseLines<3>
   : taps == 5 ? RunDepthwiseLines<5>
               : RunDepthwiseLines<7>)(job, x, begin, end, worker);
}

void DepthwiseLines(const ChannelwiseJob& job, int64_t task, int worker) {
  const int64_t begin = task * job.task_positions;
  const ImagePart all{const_cast<float*>(job.args.x.as<const float>()), 0, 0, job.args.channels};
  DepthwiseLinesFrom(job, all, begin, Min(begin + job.task_positions, job.positions), worker);
}

}  // namespace tfbs::cpu::TFBS_ISA
