// The rows of a packed convolution: for each output position, the channels that all its taps read.
#ifndef TFBS_CPU_KERNELS_PATCH_ROWS_H_
#define TFBS_CPU_KERNELS_PATCH_ROWS_H_

#include "cpu/kernels/panel_jobs.h"
#include "cpu/kernels/window_walk.h"

namespace tfbs::cpu::TFBS_ISA {

// The larger of two magnitudes. As integers, NaN is the largest.
TFBS_INLINE Vec LargerMagnitude(Vec a, Vec b) { return Vec(Ints(a) > Ints(b) ? Ints(a) : Ints(b)); }

// Packs some positions of one image. In int8 the whole image has one scale.
//
// A format packs long rows fastest, and two at a time. So each half of the image is taken as one
// row, and the packed image is [positions of a half, tiles, halves, words].
template <class Format>
void PackImage(const PanelJob& job, int64_t task, int worker) {
  const Patches& patches = job.patches;
  const int64_t channels = patches.window.channels;
  const int64_t positions = patches.window.geometry.Volume(&ConvAxis::input);
  const int64_t image = task / patches.parts, part = task % patches.parts;
  const float peak = patches.peaks ? patches.peaks[image] : 0;
  const int64_t half = CeilDiv(positions, 2), second_half_size = positions - half;
  const int64_t position_words = 2 * channels / kTileSide * Format::kWords;
  float scales[2] = {};
  XRows rows{job.args.x, 0,      half * channels,   0, 0, false, nullptr,
             peak,       scales, job.row.of(worker)};
  const int64_t end = half * (part + 1) / patches.parts;
  for (int64_t first = half * part / patches.parts; first < end;) {
    // The scratch holds two rows of the product, each of as many positions as there are taps. The
    // second half may lack the last position.
    const bool has_both = first < second_half_size;
    const int64_t left = (has_both ? Min(end, second_half_size) : end) - first;
    const int64_t count = Min(left, patches.window.geometry.taps());
    rows.start = (image * positions + first) * channels;
    rows.inputs = count * channels;
    rows.count = has_both ? 2 : 1;
    Format::PackX(rows, 2, patches.words + (image * half + first) * position_words);
    if (first == 0 && patches.scales) patches.scales[image] = scales[0];
    first += count;
  }
}

// Copies kWords words, or writes zeros if `from` is null. It uses vectors explicitly, because the
// compiler does not always do so for a memcpy of a fixed size.
template <int kWords>
TFBS_INLINE void CopyWords(const uint32_t* from, uint32_t* to) {
  constexpr int kPiece = kWords % kLanes ? kWords : kLanes;
#pragma GCC unroll 4
  for (int i = 0; i < kWords; i += kPiece) {
    if constexpr (kPiece == kLanes) {
      Write(to + i, Full{}, from ? LoadRaw<Bits>(from + i, Full{}) : Bits{});
    } else {
      from ? __builtin_memcpy(to, from, 4 * kWords) : __builtin_memset(to, 0, 4 * kWords);
    }
  }
}

// Writes the next `count` rows as Format::PackX would, by copying the tiles of the packed images.
template <int kWords>
TFBS_LOOP void GatherTiles(const PanelJob& job, WindowWalk& given, int count, int height,
                           float* scales, uint32_t* to) {
  const Patches& patches = job.patches;
  const int64_t tiles = patches.window.channels / kTileSide;
  // PackImage interleaves the two halves of an image. float32 needs no packing and is read from x,
  // as if its first half were all of it.
  const int halves = patches.words ? 2 : 1;
  const int64_t half = CeilDiv(patches.window.geometry.Volume(&ConvAxis::input), halves);
  const uint32_t* const words = patches.words ? patches.words : job.args.x.as<const uint32_t>();
  const int64_t from_tile = halves * kWords, to_tile = height * kWords;
  const int64_t position_words = tiles * from_tile, image_words = half * position_words;
  WindowWalk walk = given;
  for (int row = 0; row < height; ++row) {
    const uint32_t* const image = words + walk.image() * image_words;
    if (row < count && patches.scales) scales[row] = patches.scales[walk.image()];
    uint32_t* at = to + row * kWords;
    walk.ForTaps([&](int64_t, int64_t position) {
      const uint32_t* from = position < half ? image + position * position_words
                                             : image + (position - half) * position_words + kWords;
      const bool is_inside = position != WindowWalk::kOutside;
      for (int64_t i = 0; !is_inside && i < tiles; ++i, at += to_tile)
        CopyWords<kWords>(nullptr, at);
      for (int64_t i = 0; is_inside && i < tiles; ++i, at += to_tile, from += from_tile) {
        CopyWords<kWords>(from, at);
      }
    });
    // Where the microkernel is higher than the rows that are left, the last row is repeated.
    if (row + 1 < count || row + 1 == height) walk.Next();
  }
  given = walk;
}

// Writes the next `count` rows as float32, with their gains. It may write a vector past the end.
template <class T>
TFBS_LOOP void GatherElements(const PanelJob& job, WindowWalk& walk, int count, float* to) {
  const Patches& patches = job.patches;
  const ConvGeometry& geometry = patches.window.geometry;
  const int64_t channels = patches.window.channels, taps = geometry.taps();
  const int64_t image_size = geometry.Volume(&ConvAxis::input) * channels;
  const T* const x = job.args.x.as<const T>();
  const T* const all_gains = patches.gains.as<const T>();
  const int64_t* const shifts = patches.window.shifts;
  // With few channels, the taps of a run are best copied together.
  const int64_t together = patches.window.RunTaps();
  const int64_t run = together * channels;
  // Partial loads are slow, so each run is copied in whole vectors, and the next run overwrites the
  // excess. A window that starts at this element of x or later would then read past the end of x.
  const int64_t whole_until =
      geometry.batch * image_size - (shifts[taps - 1] + 1) * channels - kLanes;
  for (int row = 0; row < count; ++row, walk.Next()) {
    const int64_t image = walk.image() * image_size, corner = image + walk.Position(0) * channels;
    if (walk.IsInside() && !all_gains && corner < whole_until) {
      for (int64_t tap = 0; tap < taps; tap += together, to += run) {
        const T* const from = x + corner + shifts[tap] * channels;
        for (int64_t i = 0; i < run; i += kLanes) Store(to + i, Load(from + i));
      }
      continue;
    }
    walk.ForTaps([&](int64_t, int64_t position) {
      const T* const from = x + image + position * channels;
      if (position == WindowWalk::kOutside) {
        for (int64_t i = 0; i < channels; i += kLanes) Store(to + i, Vec{});
      } else if (all_gains) {
        const T* const gains = all_gains + walk.image() * channels;
        ForVectors(channels, [&](int64_t i, auto n) {
          Store(to + i, Load(from + i, n) * Load(gains + i, n));
        });
      } else {
        ForVectors(channels, [&](int64_t i, auto n) { Store(to + i, Load(from + i, n)); });
      }
      to += channels;
    });
  }
}

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_PATCH_ROWS_H_
