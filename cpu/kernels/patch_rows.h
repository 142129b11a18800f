// The rows of a packed convolution: for each output position, the channels that all its taps read.
#ifndef TFBS_CPU_KERNELS_PATCH_ROWS_H_
#define TFBS_CPU_KERNELS_PATCH_ROWS_H_

#include "cpu/kernels/panel_jobs.h"
#include "cpu/kernels/window_walk.h"

namespace tfbs::cpu::TFBS_ISA {

// The larger of two magnitudes. As integers, NaN is the largest.
TFBS_INLINE Vec LargerMagnitude(Vec a, Vec b) { return Vec(Ints(a) > Ints(b) ? Ints(a) : Ints(b)); }

// Packs some positions of one image, two at a time. In int8 the whole image has one scale.
template <class Format>
void PackImage(const PanelJob& job, int64_t task, int worker) {
  const Patches& patches = job.patches;
  const int64_t channels = patches.window.channels;
  const int64_t positions = patches.window.geometry.Volume(&ConvAxis::input);
  const int64_t image = task / patches.parts, part = task % patches.parts;
  Vec peak = {};
  for (int64_t i = 0; patches.peaks && i < patches.parts; ++i) {
    peak = LargerMagnitude(peak, Splat(patches.peaks[image * patches.parts + i]));
  }
  float scales[2] = {};
  XRows rows{job.args.x, 0,       channels, channels, 0,
             false,      nullptr, peak[0],  scales,   job.row.of(worker)};
  const int64_t pairs = CeilDiv(positions, 2),
                pair_words = 2 * channels / kTileSide * Format::kWords;
  for (int64_t pair = pairs * part / patches.parts; pair < pairs * (part + 1) / patches.parts;
       ++pair) {
    rows.start = (image * positions + 2 * pair) * channels;
    rows.count = Min<int64_t>(2, positions - 2 * pair);
    Format::PackX(rows, 2, patches.words + (image * pairs + pair) * pair_words);
    if (pair == 0 && patches.scales) patches.scales[image] = scales[0];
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
  // PackImage interleaves the positions in pairs. float32 needs no packing, and is read from x a
  // position at a time. So `position >> pairing` is the pair, and `position & pairing` the place in
  // it.
  const int pairing = patches.words ? 1 : 0, together = 1 << pairing;
  const uint32_t* const words = patches.words ? patches.words : job.args.x.as<const uint32_t>();
  const int64_t image_words =
      RoundUp(patches.window.geometry.Volume(&ConvAxis::input), together) * tiles * kWords;
  const int64_t from_tile = together * kWords, to_tile = height * kWords;
  WindowWalk walk = given;
  for (int row = 0; row < height; ++row) {
    const uint32_t* const image = words + walk.image() * image_words;
    if (row < count && patches.scales) scales[row] = patches.scales[walk.image()];
    uint32_t* at = to + row * kWords;
    walk.ForTaps([&](int64_t, int64_t position) {
      const uint32_t* from =
          image + (position >> pairing) * tiles * from_tile + (position & pairing) * kWords;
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
TFBS_LOOP void GatherElements(const PanelJob& job, WindowWalk& given, int count, float* to) {
  const Patches& patches = job.patches;
  const ConvGeometry& geometry = patches.window.geometry;
  const int64_t channels = patches.window.channels, taps = geometry.taps();
  const int64_t image_size = geometry.Volume(&ConvAxis::input) * channels;
  // The taps of the last axis read neighbours, which with few channels are best copied together.
  const int64_t together = geometry.axes[2].dilation == 1 ? geometry.axes[2].taps : 1;
  WindowWalk walk = given;
  for (int row = 0; row < count; ++row, walk.Next()) {
    const T* const image = job.args.x.as<const T>() + walk.image() * image_size;
    const auto copy = [&](int64_t position, int64_t size) {
      const T* const from = image + position * channels;
      if (position == WindowWalk::kOutside) {
        for (int64_t i = 0; i < size; i += kLanes) Store(to + i, Vec{});
      } else if (patches.gains) {
        const T* const gains = patches.gains.as<const T>() + walk.image() * channels;
        ForVectors(size, [&](int64_t i, auto n) {
          Store(to + i, Load(from + i, n) * Load(gains + i, n));
        });
      } else {
        ForVectors(size, [&](int64_t i, auto n) { Store(to + i, Load(from + i, n)); });
      }
      to += size;
    };
    if (walk.IsInside() && !patches.gains) {
      for (int64_t tap = 0; tap < taps; tap += together) {
        copy(walk.Position(tap), together * channels);
      }
    } else {
      walk.ForTaps([&](int64_t, int64_t position) { copy(position, channels); });
    }
  }
  given = walk;
}

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_PATCH_ROWS_H_
