// float32 depthwise convolution with 3 x 3 taps, for 16 lanes. One vector of channels slides along
// whole lines, with its nine weights in registers. So each input is loaded once for all the outputs
// on those lines.
#include "cpu/kernels/activation.h"
#include "cpu/kernels/build.h"
#include "cpu/kernels/image_parts.h"

#if TFBS_LANES == 16
namespace tfbs::cpu::TFBS_ISA {
namespace {

// Makes kLines neighbouring lines of one image.
template <int kStride, int kLines>
class SlidingWindow {
  static constexpr int kTaps = 3, kInputLines = (kLines - 1) * kStride + kTaps;

 public:
  SlidingWindow(const ChannelwiseArgs& args, const ImagePart& x, int64_t image, int64_t line)
      : args_(args), x_(x), image_(image), line_(line), clamp_(args.activation) {}

  void Run() const {
    const ConvAxis &height = args_.geometry.axes[1], &width = args_.geometry.axes[2];
    const int64_t position = (image_ * height.output + line_) * width.output;
    float* const y = args_.y.as<float>() + position * args_.channels + x_.first_channel;
    ForVectors(x_.channels,
               [&](int64_t i, auto lanes) { Slide(x_.first_channel + i, lanes, y + i); });
    ActivateAfterClamp(clamp_, args_.slopes, x_.first_channel, y, x_.channels,
                       kLines * width.output, args_.channels);
  }

 private:
  template <class Count>
  TFBS_LOOP void Slide(int64_t channel, Count lanes, float* y) const {
    const ConvAxis height = args_.geometry.axes[1], width = args_.geometry.axes[2];
    const int64_t channels = args_.channels;
    // A line outside the image reads the same zeros for every column.
    static constexpr float kZeros[kLanes] = {};
    const float* lines[kInputLines];
    int64_t steps[kInputLines];
#pragma GCC unroll 5
    for (int i = 0; i < kInputLines; ++i) {
      const int64_t line = line_ * kStride - height.pad + i;
      const bool is_inside = line >= 0 && line < height.input;
      const int64_t position = (image_ * height.input + line) * width.input;
      lines[i] = is_inside ? x_.data + x_.Index(position, channel) : kZeros;
      steps[i] = is_inside ? x_.channels : 0;
    }
    Vec weights[kTaps][kTaps];
#pragma GCC unroll 9
    for (int i = 0; i < kTaps * kTaps; ++i) {
      weights[i / kTaps][i % kTaps] =
          Load(args_.filters.as<const float>() + i * channels + channel, lanes);
    }
    const Vec bias = args_.bias ? Load(args_.bias.as<const float>() + channel, lanes) : Vec{};

    Vec inputs[kInputLines];
    int64_t column = -width.pad;
    const auto load_column = [&]() __attribute__((always_inline)) {
      const bool is_inside = static_cast<uint64_t>(column++) < static_cast<uint64_t>(width.input);
      if (TFBS_MOSTLY(is_inside)) {
#pragma GCC unroll 5
        for (int i = 0; i < kInputLines; ++i)
          inputs[i] = Load(lines[i], lanes), lines[i] += steps[i];
      } else {
#pragma GCC unroll 5
        for (Vec& input : inputs) input = Vec{};
      }
    };
    // Adds the column in hand to a sum of output line `line`, as its tap `tap` across.
    const auto add = [&](Vec sum, int line, int tap) __attribute__((always_inline)) {
#pragma GCC unroll 3
      for (int down = 0; down < kTaps; ++down) {
        sum = Fma(inputs[line * kStride + down], weights[down][tap], sum);
      }
      return sum;
    };
    // The sums of the outputs that have met one column of inputs so far, and two.
    Vec of_one_column[kLines], of_two_columns[kLines];
    const auto add_first = [&]() __attribute__((always_inline)) {
#pragma GCC unroll 2
      for (int line = 0; line < kLines; ++line) of_one_column[line] = add(bias, line, 0);
    };
    const auto add_second = [&]() __attribute__((always_inline)) {
#pragma GCC unroll 2
      for (int line = 0; line < kLines; ++line)
        of_two_columns[line] = add(of_one_column[line], line, 1);
    };
    const Vec least = Splat(clamp_.least), most = Splat(clamp_.most);
    load_column(), add_first();
    if (kStride == 1) load_column(), add_second(), add_first();
    for (int64_t left = width.output; left > 0; --left, y += channels) {
      if (kStride == 2) load_column(), add_second();
      load_column();
#pragma GCC unroll 2
      for (int line = 0; line < kLines; ++line) {
        const Vec sum = add(of_two_columns[line], line, 2);
        Store(y + line * width.output * channels, Clamp(sum, least, most), lanes);
      }
      if (kStride == 1) add_second();
      add_first();
    }
  }

  const ChannelwiseArgs& args_;
  const ImagePart x_;
  const int64_t image_, line_;
  const ActivationAsClamp clamp_;
};

template <int kStride>
void SlideAlongLines(const ChannelwiseArgs& args, const ImagePart& x, int64_t begin, int64_t end) {
  // Two lines share most of their inputs, and hide each other's latency.
  constexpr int kLines = 2;
  const int64_t height = args.geometry.axes[1].output;
  for (int64_t at = begin; at < end;) {
    const int64_t image = at / height, line = at % height;
    if (at + kLines <= end && line + kLines <= height) {
      SlidingWindow<kStride, kLines>(args, x, image, line).Run();
      at += kLines;
    } else {
      SlidingWindow<kStride, 1>(args, x, image, line).Run();
      ++at;
    }
  }
}

}  // namespace

void Depthwise3x3From(const ChannelwiseArgs& args, const ImagePart& x, int64_t begin, int64_t end) {
  const ConvAxis& width = args.geometry.axes[2];
  (width.stride == 1 ? SlideAlongLines<1> : SlideAlongLines<2>)(args, x, begin / width.output,
                                                                end / width.output);
}

}  // namespace tfbs::cpu::TFBS_ISA
#endif
