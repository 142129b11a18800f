// A libFuzzer target for the decoders of layouts, channel groups and masks. Whatever they accept
// must be safe to walk, and agree with itself.
#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "core/group_plan.h"
#include "core/layout_plan.h"
#include "core/mask_plan.h"

#define REQUIRE(condition) \
  ((condition) ? void() : (std::fprintf(stderr, "failed: %s\n", #condition), std::abort()))

namespace tfbs {
namespace {

bool EachOnce(const std::vector<int>& uses) {
  return std::all_of(uses.begin(), uses.end(), [](int n) { return n == 1; });
}

void Walk(const LayoutPlan& plan) {
  for (bool transpose : {false, true}) {
    const BlockLines& lines = plan.lines(transpose);
    REQUIRE(lines.size() == CeilDiv(lines.outputs, lines.out_block));
    std::vector<int> uses(plan.num_blocks());
    for (int32_t line : lines.order) {
      for (int32_t i = lines.starts[line]; i < lines.starts[line + 1]; ++i) {
        const BlockEntry entry = lines.entries[i];
        REQUIRE(entry.source >= 0 && int64_t{entry.source} * lines.in_block < lines.inputs);
        ++uses[entry.block];
      }
    }
    REQUIRE(EachOnce(uses));
  }
}

void Walk(const GroupPlan& plan) {
  for (bool transpose : {false, true}) {
    const GroupLines& lines = plan.lines(transpose);
    std::vector<int> uses(plan.num_weights()), owners(lines.outputs);
    for (int32_t line = 0; line < lines.size(); ++line) {
      const int32_t* ids = &lines.output_ids[line * kGroupLineWidth];
      for (int j = 0; j < kGroupLineWidth && ids[j] >= 0; ++j) {
        ++owners[ids[j]];
        for (int32_t i = lines.starts[line]; i < lines.starts[line + 1]; ++i) {
          const GroupTerm term = lines.terms[i];
          REQUIRE(term.input >= 0 && term.input < lines.inputs);
          ++uses[term.weight + lines.columns[term.map + j]];
        }
      }
    }
    REQUIRE(EachOnce(uses) && EachOnce(owners));
  }
}

// A tile that is called empty or full must be so by its bits.
void Walk(const MaskPlan& plan) {
  const MaskProgram mask = plan.program();
  for (int length : {1, 45, 100, MaskPlan::kMaxLength}) {
    if (!plan.Check(-1, 1, length).ok()) return;
    const int key = (length - 1) / 32 * 32;
    for (int query : {-40, -2, 0, 30, length - 2}) {
      const int head = std::max(mask.programs, 1) - 1;
      const Coverage coverage =
          mask.Classify(head, {query, query + 3}, {key, length - 1}, length, 0,
                        [](int term) { return term % 2 ? kFull : kEmpty; });
      for (int i = query; i <= query + 3; ++i) {
        const uint32_t bits =
            mask.Bits(head, i, key, length, 0, [](int term) { return term % 2 ? ~0u : 0; });
        REQUIRE(coverage != kEmpty || bits == 0);
        REQUIRE(coverage != kFull || bits == BitRange(0, length - 1 - key));
      }
    }
  }
}

// Each byte is a small word, and -128 escapes a whole one, so that mutations reach deep.
template <class T>
void Fuzz(const uint8_t* data, const uint8_t* end) {
  T().Decode({reinterpret_cast<const char*>(data), static_cast<size_t>(end - data)}).ok();
  std::vector<int32_t> words{T::kMagic, T::kVersion};
  while (data != end) {
    words.push_back(static_cast<int8_t>(*data++));
    if (words.back() != -128 || end - data < 4) continue;
    std::memcpy(&words.back(), data, 4);
    data += 4;
  }
  // Millions of lines are valid, and would only use up the time.
  const auto slow = [&](size_t i) {
    return i < words.size() && words[i] > 1 << 12 && words[i] <= LayoutPlan::kMaxFeatures;
  };
  if (slow(2) || slow(3)) return;
  T plan;
  if (plan.Decode({reinterpret_cast<const char*>(words.data()), 4 * words.size()}).ok()) Walk(plan);
}

}  // namespace
}  // namespace tfbs

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace tfbs;
  constexpr decltype(&Fuzz<MaskPlan>) kTargets[] = {Fuzz<LayoutPlan>, Fuzz<GroupPlan>,
                                                    Fuzz<MaskPlan>};
  if (size > 0) kTargets[data[0] % 3](data + 1, data + size);
  return 0;
}
