// Decodes and checks a mask. Kernels follow a program's indices unchecked, so every one of them is
// checked here.
#include "core/mask_plan.h"

#include <algorithm>

namespace tfbs {
namespace {

template <class... Parts>
Status Damaged(const Parts&... parts) {
  return InvalidArgument("the mask is damaged: ", parts...);
}

}  // namespace

Status MaskPlan::CheckLeaf(const MaskNode& node) {
  if (node.kind < MaskKind::kBand || node.kind > MaskKind::kDynamic) {
    return Damaged("it has a node of kind ", static_cast<int32_t>(node.kind));
  }
  if (node.kind == MaskKind::kBand) return {};
  const int least_size = node.kind == MaskKind::kGlobal ? 0 : 1;  // the others divide by it
  TFBS_RETURN_IF_ERROR(CheckRange("a mask's size", node.size, least_size, kMaxSize));
  TFBS_RETURN_IF_ERROR(CheckRange("a mask's count", node.count, 0, kMaxSize));
  if (node.kind == MaskKind::kDynamic) {
    if (dynamic_terms_ > 0 && node.size != dynamic_block_) return Damaged("its block sizes differ");
    dynamic_block_ = node.size, dynamic_terms_ = std::max(dynamic_terms_, node.term() + 1);
  }
  draws_by_length_ |= node.kind == MaskKind::kRandom;
  counts_padding_ |= node.kind == MaskKind::kRandomUnpadded;
  return IsBitmap(node.kind) ? CheckBitmap(node) : Status();
}

// Whether these words lie in the pool, and so does all that they point to.
bool MaskPlan::WordsFit(int64_t first, int64_t count, int64_t target_size) const {
  const int64_t size = pool.size();
  const auto fits = [&](int32_t code) {
    return code >= kFullTile && (code < 0 || code <= size - target_size);
  };
  return first + count <= size &&
         std::all_of(pool.begin() + first, pool.begin() + first + count, fits);
}

Status MaskPlan::CheckBitmap(const MaskNode& node) {
  const bool nested = node.kind == MaskKind::kNestedBitmap;
  if (!checked_bitmaps_.insert({node.kind, node.size, node.offset()}).second) return {};
  const int64_t size = pool.size(), first = int64_t{node.offset()} + 2;
  if (first > size) return Damaged("a bitmap lies outside it");
  const int64_t side = nested ? 32 * 32 : 32;
  int64_t words = 1;
  for (int axis = 0; axis < 2; ++axis) {
    const int32_t length = pool[node.offset() + axis];
    TFBS_RETURN_IF_ERROR(CheckRange("the length that a mask covers", length, 1, kMaxSize));
    max_lengths_[axis] = std::min(max_lengths_[axis], length);
    words *= CeilDiv(length, side * node.size);
  }
  bool fits = WordsFit(first, words, side);
  for (int64_t n = first; nested && fits && n < first + words; ++n) {
    if (pool[n] >= 0 && checked_regions_.insert(pool[n]).second) fits = WordsFit(pool[n], side, 32);
  }
  return fits ? Status() : Damaged("a bitmap's tiles lie outside it");
}

// Checks the nodes from `begin` to `end`, and finds the band outside which they keep nothing.
Status MaskPlan::CheckProgram(int32_t begin, int32_t end, Band& band) {
  TFBS_RETURN_IF_ERROR(
      CheckRange("the number of a mask's terms and operators", end - begin, 1, kMaxNodes));
  std::vector<Band> stack;
  for (int32_t n = begin; n < end; ++n) {
    const MaskNode& node = nodes[n];
    only_band_ &= node.kind == MaskKind::kAnd || node.kind == MaskKind::kBand;
    if (node.kind == MaskKind::kAnd || node.kind == MaskKind::kOr) {
      if (stack.size() < 2) return Damaged("an operator lacks an operand");
      const Band a = stack.back(), b = stack[stack.size() - 2];
      stack.pop_back();
      stack.back() = node.kind == MaskKind::kAnd
                         ? Band{std::max(a.low, b.low), std::min(a.high, b.high)}
                         : Band{std::min(a.low, b.low), std::max(a.high, b.high)};
      continue;
    }
    TFBS_RETURN_IF_ERROR(CheckLeaf(node));
    const int32_t reach = std::min<int64_t>(node.size * (node.count + int64_t{1}) - 1, INT32_MAX);
    stack.push_back(node.kind == MaskKind::kBand      ? Band{node.low(), node.high()}
                    : node.kind == MaskKind::kChunked ? Band{-reach, reach}
                                                      : Band{});
    TFBS_RETURN_IF_ERROR(CheckRange("a mask's nesting", stack.size(), 1, kMaskStack));
  }
  if (stack.size() != 1) return Damaged("a term lacks an operator");
  band = stack.back();
  return {};
}

Status MaskPlan::Decode(std::string_view encoded) {
  if (encoded.empty()) return {};
  WordReader reader(encoded);
  std::vector<int32_t> header, words;
  TFBS_RETURN_IF_ERROR(reader.ReadHeader("mask", kMagic, kVersion, 3, header));
  heads_ = header[0];
  const int64_t programs = std::max(heads_, 1);
  if (heads_ < 0 || !reader.Read(programs + 1, starts) ||
      !reader.Read(int64_t{4} * header[1], words) || !reader.Read(header[2], pool) ||
      !reader.done()) {
    return Damaged("its ", encoded.size(), " bytes do not match its header");
  }
  if (starts.front() != 0 || starts.back() != header[1] ||
      !std::is_sorted(starts.begin(), starts.end())) {
    return Damaged("its programs' starts must rise from 0 to ", header[1]);
  }
  for (size_t i = 0; i < words.size(); i += 4) {
    nodes.push_back({static_cast<MaskKind>(words[i]), words[i + 1], words[i + 2], words[i + 3]});
  }
  only_band_ = programs == 1;
  band_ = {INT32_MAX, INT32_MIN};
  for (int64_t program = 0; program < programs; ++program) {
    Band band;
    TFBS_RETURN_IF_ERROR(CheckProgram(starts[program], starts[program + 1], band));
    band_ = {std::min(band_.low, band.low), std::max(band_.high, band.high)};
  }
  // Classification takes a band to hold something; an empty one is moved out of all reach.
  if (band_.low > band_.high) band_ = {INT32_MAX, INT32_MAX};
  return {};
}

Status MaskPlan::Check(int64_t query_heads, int64_t query_length, int64_t key_length) const {
  if (heads_ > 0 && query_heads >= 0 && query_heads != heads_) {
    return InvalidArgument("the mask is for ", heads_, " heads, but query has ", query_heads);
  }
  if (query_length <= max_lengths_[0] && key_length <= max_lengths_[1]) return {};
  return InvalidArgument("the mask covers up to ", max_lengths_[0], " queries and ",
                         max_lengths_[1], " keys, got ", query_length, " and ", key_length);
}

Status MaskPlan::CheckOffset(int64_t query_offset, int64_t query_length) const {
  if (checked_bitmaps_.empty() || query_length == 0) return {};
  if (query_offset >= 0 && query_offset <= max_lengths_[0] - query_length) return {};
  return InvalidArgument("the mask covers query positions 0 to ", max_lengths_[0] - 1, ", got ",
                         query_length, " queries from query_offset ", query_offset,
                         "; make its table cover every position");
}

MaskProgram MaskPlan::program() const {
  return {band_.low,
          band_.high,
          only_band_ ? 0 : std::max(heads_, 1),
          checked_bitmaps_.empty() ? 0 : max_lengths_[0],
          starts.data(),
          nodes.data(),
          pool.data()};
}

}  // namespace tfbs
