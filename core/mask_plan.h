// The plan of an attention mask: its saved encoding, and what the op needs to know about it.
#ifndef TFBS_CORE_MASK_PLAN_H_
#define TFBS_CORE_MASK_PLAN_H_

#include <set>
#include <string_view>
#include <tuple>
#include <vector>

#include "core/mask.h"
#include "core/plan.h"

namespace tfbs {

// A checked mask. Its attribute is empty for no mask, or little-endian int32 words:
//   kMagic, kVersion, heads (0 if all heads share one program), number of nodes, size of the pool,
//   the first node of each program and the end of the last, the nodes, the pool. See mask.h.
class MaskPlan : public Plan {
 public:
  static constexpr int32_t kMagic = 0x4B4D5342;  // "BSMK"
  static constexpr int32_t kVersion = 2;         // version 1 lacks the kinds after kBitmap
  // With these, positions and their differences fit in int32.
  static constexpr int32_t kMaxLength = 1 << 28;
  static constexpr int32_t kMaxSize = 1 << 30;  // of a block, a stride or a count
  static constexpr int32_t kMaxNodes = 255;     // of one program

  Status Decode(std::string_view encoded);
  size_t bytes() const override { return 4 * (starts.size() + 4 * nodes.size() + pool.size()); }

  // Refuses a problem that the mask was not made for. Negative sizes are unknown.
  Status Check(int64_t query_heads, int64_t query_length, int64_t key_length) const;

  // Refuses queries at positions that a bitmap does not cover.
  Status CheckOffset(int64_t query_offset, int64_t query_length) const;

  bool counts_padding() const { return counts_padding_; }
  bool draws_by_length() const { return draws_by_length_; }
  int32_t dynamic_terms() const { return dynamic_terms_; }
  int32_t dynamic_block() const { return dynamic_block_; }

  // The program points into the vectors below, so this plan must outlive it.
  MaskProgram program() const;

  std::vector<int32_t> starts, pool;
  std::vector<MaskNode> nodes;

 private:
  struct Band {
    int32_t low = INT32_MIN, high = INT32_MAX;
  };

  Status CheckLeaf(const MaskNode& node);
  Status CheckBitmap(const MaskNode& node);
  bool WordsFit(int64_t first, int64_t count, int64_t target_size) const;
  Status CheckProgram(int32_t begin, int32_t end, Band& band);

  int32_t heads_ = 0, dynamic_terms_ = 0, dynamic_block_ = 1;
  Band band_;
  bool only_band_ = true, counts_padding_ = false, draws_by_length_ = false;
  int32_t max_lengths_[2] = {kMaxSize, kMaxSize};                     // what the bitmaps cover
  std::set<std::tuple<MaskKind, int32_t, int32_t>> checked_bitmaps_;  // many heads may share one
  std::set<int32_t> checked_regions_;
};

}  // namespace tfbs

#endif  // TFBS_CORE_MASK_PLAN_H_
