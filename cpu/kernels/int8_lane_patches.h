// The rows of an int8 convolution, for int8_row_lanes.h.
//
// Each image is quantised once, with its positions as the rows: [sets of 16 positions, tiles,
// words, lanes]. What one tap of 16 neighbouring rows reads then lies in a few of those sets, and
// takes one permutation of lanes from each.
#ifndef TFBS_CPU_KERNELS_INT8_LANE_PATCHES_H_
#define TFBS_CPU_KERNELS_INT8_LANE_PATCHES_H_

#include "cpu/kernels/int8_lane_packing.h"

namespace tfbs::cpu::TFBS_ISA {

class LaneImages {
 public:
  TFBS_INLINE explicit LaneImages(const PanelJob& job)
      : job_(job),
        patches_(job.patches),
        positions_(job.patches.window.geometry.Volume(&ConvAxis::input)),
        sets_(CeilDiv(positions_, kLanes)),
        tiles_(job.patches.window.channels / kTileSide) {}

  // Quantises one part of one image, with the scale of the whole image.
  TFBS_LOOP void Pack(int64_t task, int worker) const {
    const int64_t image = task / patches_.parts, part = task % patches_.parts;
    const int64_t channels = patches_.window.channels;
    XRows rows{};
    rows.x = job_.args.x;
    rows.stride = rows.inputs = channels;
    rows.least_peak = patches_.peaks[image];
    const int64_t end = sets_ * (part + 1) / patches_.parts;
    for (int64_t set = sets_ * part / patches_.parts; set < end; ++set) {
      rows.start = (image * positions_ + set * kLanes) * channels;
      rows.count = Lanes(positions_ - set * kLanes);
      const Vec scales = WithType(rows.x.dtype, [&](auto type) {
        const LaneQuantizer<decltype(type)> quantizer(rows, 0);
        return quantizer.Pack(job_.row.of(worker), {Tile(image * sets_ + set, 0), kLanes});
      });
      if (set == 0) patches_.scales[image] = scales[0];
    }
  }

  // Writes the next rows as sets of 16, with the lanes along them.
  TFBS_LOOP void GatherSets(WindowWalk& given, const XRows& rows, int height, uint32_t* to) const {
    const int64_t taps = patches_.window.geometry.taps();
    uint32_t* const places = reinterpret_cast<uint32_t*>(rows.scratch);  // [taps, lanes]
    WindowWalk walk = given;  // A copy can stay in registers.
    for (int first = 0; first < height; first += kLanes) {
      const int count = Lanes(rows.count - first);
      if (count < kLanes) {
        for (int64_t i = 0; i < taps * kLanes; ++i) places[i] = kOutside;
      }
      for (int lane = 0; lane < count; ++lane, walk.Next()) {
        rows.scales[first + lane] = patches_.scales[walk.image()];
        const int64_t start = walk.image() * sets_ * kLanes;
        walk.ForTaps([&](int64_t tap, int64_t position) {
          places[tap * kLanes + lane] =
              position == WindowWalk::kOutside ? kOutside : start + position;
        });
      }
      LaneWriter writer(to + first * LaneWords::kCount, height);
      for (int64_t tap = 0; tap < taps; ++tap) GatherTap(places + tap * kLanes, writer);
    }
    given = walk;
  }

  // Writes the next few rows one by one, as GroupMicrokernel reads them. Rows past the count are
  // zeros.
  TFBS_LOOP void GatherRows(WindowWalk& walk, const XRows& rows, int height, uint32_t* to) const {
    const int64_t tile_words = height * LaneWords::kCount;
    __builtin_memset(to, 0, patches_.window.geometry.taps() * tiles_ * tile_words * sizeof *to);
    for (int row = 0; row < rows.count; ++row, walk.Next()) {
      rows.scales[row] = patches_.scales[walk.image()];
      walk.ForTaps([&](int64_t tap, int64_t position) {
        for (int64_t tile = 0; position != WindowWalk::kOutside && tile < tiles_; ++tile) {
          const uint32_t* const from =
              Tile(walk.image() * sets_ + position / kLanes, tile) + position % kLanes;
          uint32_t* const own = to + (tap * tiles_ + tile) * tile_words + row * LaneWords::kCount;
          for (int word = 0; word < kGathered; ++word) own[word] = from[word * kLanes];
          // That microkernel takes the correction without the multiplier.
          own[kRowCorrection] =
              from[LaneWords::kCorrection * kLanes] * from[LaneWords::kInverse * kLanes];
        }
      });
    }
  }

 private:
  // A place counts the positions of all packed images. The launcher keeps them below this one.
  static constexpr uint32_t kOutside = ~0u;
  // The values and the multiplier. The other words follow from them.
  static constexpr int kGathered = LaneWords::kMultiplier + 1;
  static constexpr int kRowCorrection = kGathered;  // where GroupMicrokernel reads it
  static constexpr int kTileWords = LaneWords::kCount * kLanes;

  TFBS_INLINE uint32_t* Tile(int64_t set, int64_t tile) const {
    return patches_.words + (set * tiles_ + tile) * kTileWords;
  }

  // Writes the tiles of one tap, which reads these 16 places.
  TFBS_INLINE void GatherTap(const uint32_t* places, LaneWriter& writer) const {
    // The sets that hold those places. The places rise, so equal sets are neighbours.
    uint32_t sets[kLanes + 1], last = kOutside;
    int count = 0;
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) {
      const uint32_t set = places[lane] == kOutside ? last : places[lane] / kLanes;
      sets[count] = set;
      count += set != last;
      last = set;
    }
    const Bits all = LoadRaw<Bits>(places, Full{});
    const Bits lane_sets = all / kLanes, lanes = all % kLanes;
    const int64_t tiles = tiles_, set_words = tiles * kTileWords;
    const uint32_t* of_first_set = patches_.words;
    for (int64_t tile = 0; tile < tiles; ++tile, of_first_set += kTileWords) {
      Bits words[kGathered] = {};
      for (int i = 0; i < count; ++i) {
        const uint32_t* const from = of_first_set + sets[i] * set_words;
#pragma GCC unroll 5
        for (int word = 0; word < kGathered; ++word) {
          const Bits moved = Permute(LoadRaw<Bits>(from + word * kLanes, Full{}), lanes);
          words[word] = lane_sets == sets[i] ? moved : words[word];
        }
      }
      // The padding has zeros for all its words, and so an even multiplier.
      if (tile % 2 == 0) writer.StartGroup(words[LaneWords::kMultiplier] | 1);
      writer.AddTile(words);
    }
  }

  const PanelJob& job_;
  const Patches& patches_;
  const int64_t positions_, sets_, tiles_;  // of an image, and of a position
};

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_INT8_LANE_PATCHES_H_
