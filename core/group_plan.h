// The plan of a ChannelGroups value: its saved encoding, and the tables that kernels walk.
#ifndef TFBS_CORE_GROUP_PLAN_H_
#define TFBS_CORE_GROUP_PLAN_H_

#include <string_view>
#include <vector>

#include "core/entries.h"
#include "core/plan.h"

namespace tfbs {

// Channel groups as one product walks them. A line is up to kGroupLineWidth outputs that the same
// groups write, so every output has one owner, and every weight is in exactly one term of one line.
// Outputs that no group writes are in lines without terms.
struct GroupLines {
  int32_t inputs, outputs;
  std::vector<int32_t> output_ids;  // [lines, kGroupLineWidth], ascending, then -1
  std::vector<int32_t> starts;      // line i is terms[starts[i]] to terms[starts[i + 1]]
  std::vector<GroupTerm> terms;     // by group, then in the order of the group's list
  std::vector<int32_t> columns;     // see GroupTerm; one entry for each output of the line

  int32_t size() const { return static_cast<int32_t>(starts.size()) - 1; }
};

// Checked channel groups. Their attribute is little-endian int32 words:
//   kMagic, kVersion, inputs, outputs, number of groups,
//   then for each group: its numbers of inputs and of outputs, its input ids, its output ids.
class GroupPlan : public Plan {
 public:
  static constexpr int32_t kMagic = 0x47435342;  // "BSCG"
  static constexpr int32_t kVersion = 1;
  static constexpr int32_t kMaxChannels = 1 << 22;
  static constexpr int32_t kMaxWeights = 1 << 26;  // for each tap

  static bool Describes(std::string_view encoded) { return encoded.substr(0, 4) == "BSCG"; }

  Status Decode(std::string_view encoded);
  size_t bytes() const override;

  const GroupLines& lines(bool transpose) const { return lines_[transpose]; }
  int32_t inputs() const { return lines_[0].inputs; }
  int32_t outputs() const { return lines_[0].outputs; }
  int32_t num_weights() const { return num_weights_; }

 private:
  GroupLines lines_[2];
  int32_t num_weights_ = 0;
};

}  // namespace tfbs

#endif  // TFBS_CORE_GROUP_PLAN_H_
