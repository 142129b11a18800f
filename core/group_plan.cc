// Decodes and checks channel groups, and regroups them into the lines that group_plan.h describes.
#include "core/group_plan.h"

#include <algorithm>
#include <numeric>

namespace tfbs {
namespace {

struct Group {
  std::vector<int32_t> ids[2];  // of its inputs, and of its outputs
  int32_t first_weight;
};

Status CheckIds(std::vector<int32_t> ids, int32_t channels, const char* side, size_t group) {
  std::sort(ids.begin(), ids.end());
  if (!ids.empty() && (ids.front() < 0 || ids.back() >= channels)) {
    return InvalidArgument("the ", side, " ids of group ", group, " must be from 0 to ",
                           channels - 1, ", got ", ids.front() < 0 ? ids.front() : ids.back());
  }
  const auto repeated = std::adjacent_find(ids.begin(), ids.end());
  if (repeated == ids.end()) return {};
  return InvalidArgument("the ", side, " ids of group ", group, " must be distinct, got ",
                         *repeated, " twice");
}

GroupLines MakeLines(const std::vector<Group>& groups, const int32_t (&channels)[2],
                     bool transpose) {
  // Which of a group's two lists of ids this product reads, and which it writes.
  const int from = transpose ? 1 : 0;
  const int to = 1 - from;
  // For each output, the groups that write it, and where it stands in their lists.
  std::vector<std::vector<int32_t>> writers(channels[to]), places(channels[to]);
  for (size_t g = 0; g < groups.size(); ++g) {
    if (groups[g].ids[from].empty()) continue;
    for (size_t place = 0; place < groups[g].ids[to].size(); ++place) {
      writers[groups[g].ids[to][place]].push_back(g);
      places[groups[g].ids[to][place]].push_back(place);
    }
  }
  // Sorting brings together the outputs that the same groups write, which can share a line.
  std::vector<int32_t> order(channels[to]);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int32_t a, int32_t b) { return writers[a] < writers[b]; });

  GroupLines lines{channels[from], channels[to], {}, {0}, {}, {}};
  for (auto first = order.begin(), last = first; first != order.end(); first = last) {
    const std::vector<int32_t>& shared = writers[*first];
    while (last != order.end() && last - first < kGroupLineWidth && writers[*last] == shared)
      ++last;
    lines.output_ids.insert(lines.output_ids.end(), first, last);
    lines.output_ids.resize(lines.starts.size() * kGroupLineWidth, -1);
    for (size_t w = 0; w < shared.size(); ++w) {
      const Group& group = groups[shared[w]];
      const auto row = static_cast<int32_t>(group.ids[1].size());
      const auto map = static_cast<int32_t>(lines.columns.size());
      for (auto output = first; output != last; ++output) {
        lines.columns.push_back(places[*output][w] * (transpose ? row : 1));
      }
      int32_t weight = group.first_weight;
      for (int32_t input : group.ids[from]) {
        lines.terms.push_back({input, weight, map});
        weight += transpose ? 1 : row;
      }
    }
    lines.starts.push_back(lines.terms.size());
  }
  return lines;
}

}  // namespace

Status GroupPlan::Decode(std::string_view encoded) {
  WordReader reader(encoded);
  std::vector<int32_t> header, sizes;
  TFBS_RETURN_IF_ERROR(reader.ReadHeader("layout", kMagic, kVersion, 3, header));
  const int32_t channels[2] = {header[0], header[1]};
  TFBS_RETURN_IF_ERROR(CheckRange("the layout's inputs", channels[0], 0, kMaxChannels));
  TFBS_RETURN_IF_ERROR(CheckRange("the layout's outputs", channels[1], 0, kMaxChannels));
  std::vector<Group> groups;
  int64_t weights = 0;
  while (!reader.done()) {
    Group group{{}, static_cast<int32_t>(weights)};
    if (!reader.Read(2, sizes) || !reader.Read(sizes[0], group.ids[0]) ||
        !reader.Read(sizes[1], group.ids[1])) {
      return InvalidArgument("the layout is damaged: group ", groups.size(), " is cut short");
    }
    TFBS_RETURN_IF_ERROR(CheckIds(group.ids[0], channels[0], "input", groups.size()));
    TFBS_RETURN_IF_ERROR(CheckIds(group.ids[1], channels[1], "output", groups.size()));
    weights += int64_t{sizes[0]} * sizes[1];
    TFBS_RETURN_IF_ERROR(CheckRange("the groups' weights for one tap", weights, 0, kMaxWeights));
    groups.push_back(std::move(group));
  }
  if (static_cast<int64_t>(groups.size()) != header[2]) {
    return InvalidArgument("the layout is damaged: expected ", header[2], " groups, got ",
                           groups.size());
  }
  num_weights_ = weights;
  for (bool transpose : {false, true}) lines_[transpose] = MakeLines(groups, channels, transpose);
  return {};
}

size_t GroupPlan::bytes() const {
  size_t total = 0;
  for (const GroupLines& lines : lines_) {
    total += sizeof(GroupTerm) * lines.terms.size() +
             4 * (lines.output_ids.size() + lines.starts.size() + lines.columns.size());
  }
  return total;
}

}  // namespace tfbs
