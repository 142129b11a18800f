#include "cuda/launch/tiles.h"

#include <algorithm>

namespace tfbs::cuda {
namespace {

template <class Shape>
constexpr TileChoice Describe(const char* name) {
  return {name, Shape::kM, Shape::kN, Shape::kThreads, Shape::kBytes};
}

constexpr TileChoice tall64 = Describe<shapes::tall64>("tall64");
constexpr TileChoice tall32 = Describe<shapes::tall32>("tall32");
constexpr TileChoice tall16 = Describe<shapes::tall16>("tall16");
constexpr TileChoice short32 = Describe<shapes::short32>("short32");
constexpr TileChoice gather32 = Describe<shapes::gather32>("gather32");

}  // namespace

LaunchConfig TileChoice::Config(const std::string& family, int64_t blocks, bool images) const {
  const int extra = gathers  ? (rows + 32) * kPlaceBytes
                    : images ? std::max(rows, threads) * kSiteBytes
                             : 0;
  return {family + "_" + shape + "_" + arithmetic, blocks, threads, shared_bytes + extra};
}

TileChoice ChooseTile(const TileRequest& request, const Device& device, bool allow_tf32) {
  const char* arithmetic = Arithmetic(request.dtype, device, allow_tf32);
  const auto is = [&](std::string_view name) { return name == arithmetic; };
  const std::string& forced = GetTuning().tile;
  const auto suits = [&](const TileChoice& tile) {
    const int64_t blocks = request.repeats * CeilDiv(request.height, tile.rows) *
                           CeilDiv(request.out_block, tile.columns);
    return RunsOn(tile.shape, device.capability) &&
           tile.shared_bytes + tile.rows * kSiteBytes <= device.max_shared_bytes &&
           (forced.empty() ? 2 * request.height > tile.rows && blocks >= device.multiprocessors
                           : forced == tile.shape);
  };
  TileChoice tile = short32;
  if (!request.aligned || is("bf16fma")) {
    tile = gather32;
    tile.gathers = true;
  } else if (request.out_block > 32 && !is("f32") && suits(tall64)) {
    tile = tall64;
  } else if (request.out_block > 16 && suits(tall32)) {
    tile = tall32;
  } else if ((request.out_block <= 16 || !forced.empty()) && suits(tall16)) {
    tile = tall16;
  }
  tile.arithmetic = arithmetic;
  return tile;
}

bool FitsWideCopies(const LineTable& lines, const Rows& rows, int64_t most_rows, DType dtype) {
  const int vector = 16 / SizeOf(dtype);
  const int64_t images = most_rows / rows.image_positions.value + 2;
  return !lines.has_groups && !rows.channels_first && lines.sizes.inputs % vector == 0 &&
         lines.sizes.in_block.value % vector == 0 && lines.sizes.out_block % vector == 0 &&
         images * rows.source_positions < int64_t{1} << 32;
}

Status CheckDepth(const LineTable& lines, int64_t taps) {
  const int64_t depth = int64_t{lines.longest} * lines.sizes.in_block.value * taps;
  return CheckRange("the number of weights of one output on a GPU", depth, 0, 2'000'000'000);
}

}  // namespace tfbs::cuda
