// Fills a patch from an image, and finds where positions and taps lie in it. Arrays of four axes
// start with the batch, so spatial axis d is their axis d + 1.
#include "cpu/kernels/patch.h"

#include "cpu/kernels/matrix_view.h"

namespace tfbs::cpu::TFBS_ISA {

ImageSteps::ImageSteps(const ConvPhase& phase, int32_t PhaseAxis::* size, int64_t channels,
                       bool first) {
  axes[3] = first ? 1 : channels;
  for (int d = 2; d >= 0; --d) axes[d] = axes[d + 1] * (phase.axes[d].*size);
  channel = first ? axes[0] : 1;
  if (first) axes[0] *= channels;
}

Patch::Patch(const ConvGeometry& geometry, const ConvPhase& phase, const Boxes& boxes, int64_t box,
             const Strips& strips)
    : phase_(phase),
      source_(phase, &PhaseAxis::source_size, strips.inputs, geometry.channels_first),
      result_(phase, &PhaseAxis::result_size, strips.outputs, geometry.channels_first),
      channels_(strips.inputs) {
  for (int d = 3; d >= 0; box /= boxes.counts[d--]) {
    first_[d] = box % boxes.counts[d] * boxes.sides[d];
    const int64_t size = d ? phase.axes[d - 1].positions : geometry.batch;
    sides_[d] = Min(boxes.sides[d], size - first_[d]);
  }
  steps_[3] = boxes.pitch;
  for (int d = 2; d >= 0; --d) {
    axes_[d] = PatchAxis(phase.axes[d], sides_[d + 1], boxes.unfolded[d]);
    steps_[d] = steps_[d + 1] * axes_[d].slots();
  }
}

int64_t Patch::taps() const {
  return int64_t{phase_.axes[0].taps} * phase_.axes[1].taps * phase_.axes[2].taps;
}

void Patch::ListRows(Row* rows) const {
  const auto result = [&](int d, int64_t i) {
    const PhaseAxis& axis = phase_.axes[d];
    return (axis.first + (first_[d + 1] + i) * axis.step) * result_.axes[d + 1];
  };
  for (int64_t n = 0; n < sides_[0]; ++n) {
    for (int64_t i = 0; i < sides_[1]; ++i) {
      for (int64_t j = 0; j < sides_[2]; ++j) {
        *rows++ = {n * steps_[0] + i * axes_[0].position_step * steps_[1] +
                       j * axes_[1].position_step * steps_[2],
                   (first_[0] + n) * result_.axes[0] + result(0, i) + result(1, j) + result(2, 0)};
      }
    }
  }
}

Patch::Tap Patch::tap(int64_t index) const {
  Tap tap{0, 0};
  int64_t later = 1;  // the filter's taps on the later axes
  for (int d = 2; d >= 0; --d) {
    const PhaseAxis& axis = phase_.axes[d];
    const int64_t t = index % axis.taps;
    tap.slot += (axes_[d].first_slot + t * axes_[d].tap_step) * steps_[d + 1];
    tap.filter += (axis.first_tap + t * axis.tap_step) * later;
    index /= axis.taps;
    later *= axis.filter_size;
  }
  return tap;
}

// The source position that a slot holds, which may be outside the image.
int64_t Patch::Source(int d, int64_t slot) const {
  const PhaseAxis& axis = phase_.axes[d];
  const PatchAxis& own = axes_[d];
  return axis.origin + first_[d + 1] * axis.stride - own.first_slot +
         slot / own.length * axis.dilation + slot % own.length * own.source_step;
}

void Patch::FillRow(Input source, int64_t start, bool inside, float* row) const {
  const PatchAxis& own = axes_[2];
  const int64_t pitch = steps_[3], step = own.source_step;
  const auto slots_before = [&](int64_t distance) {
    return inside ? Min(CeilDiv(Max<int64_t>(distance, 0), step), own.length) : 0;
  };
  for (int64_t run = 0; run < own.runs; ++run, row += own.length * pitch) {
    const int64_t first = Source(2, run * own.length);
    const int64_t begin = slots_before(-first);
    const int64_t end = slots_before(phase_.axes[2].source_size - first);
    for (int64_t i = 0; i < begin * pitch; i += kLanes) Store(row + i, Vec{});
    for (int64_t i = end * pitch; i < own.length * pitch; i += kLanes) Store(row + i, Vec{});
    if (begin == end) continue;
    const int64_t offset = start + (first + begin * step) * source_.axes[3];
    Gather(source,
           {offset, end - begin, step * source_.axes[3], {0, channels_, nullptr}, source_.channel},
           row + begin * pitch, pitch);
  }
}

void Patch::Fill(Input source, float* patch) const {
  const auto within = [&](int d, int64_t i) { return i >= 0 && i < phase_.axes[d].source_size; };
  for (int64_t n = first_[0]; n < first_[0] + sides_[0]; ++n) {
    for (int64_t plane = 0; plane < axes_[0].slots(); ++plane) {
      for (int64_t row = 0; row < axes_[1].slots(); ++row, patch += steps_[2]) {
        const int64_t i = Source(0, plane), j = Source(1, row);
        const bool inside = within(0, i) && within(1, j);
        const int64_t start =
            inside ? n * source_.axes[0] + i * source_.axes[1] + j * source_.axes[2] : 0;
        FillRow(source, start, inside, patch);
      }
    }
  }
}

void MultiplyStrip(TileProduct product, int64_t width) {
  const int64_t step = RoundUp(CeilDiv(width, CeilDiv(width, kTileLanes)), kLanes);
  for (int64_t lane = 0; lane < width; lane += step, product.sums += step) {
    product.lanes = Min(step, width - lane);
    product.vector_offset = lane;
    MultiplyTile(product);
  }
}

}  // namespace tfbs::cpu::TFBS_ISA
