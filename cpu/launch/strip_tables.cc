// Cuts a block layout or channel groups into the strips and pieces of cpu/kernels/strips.h.
#include "cpu/launch/strip_tables.h"

#include <algorithm>
#include <deque>

#include "core/connections.h"

namespace tfbs::cpu {
namespace {

static_assert(kGroupLineWidth <= Strips::kSide);

template <bool kTranspose>
class StripTables {
 public:
  explicit StripTables(const LayoutPlan& plan) {
    const BlockLines& lines = plan.lines(kTranspose);
    for (int64_t line = 0; line < lines.size(); ++line) {
      const int64_t first = line * lines.out_block;
      const int64_t width = std::min<int64_t>(lines.out_block, lines.outputs - first);
      for (int64_t column = 0; column < width; column += Strips::kSide) {
        const Indices columns{column, std::min(Strips::kSide, width - column), nullptr};
        for (int32_t i = lines.starts[line]; i < lines.starts[line + 1]; ++i) {
          AddBlock(lines, lines.entries[i], columns);
        }
        EndStrip({first + column, columns.count, nullptr});
      }
    }
    view_.overhangs = lines.inputs % lines.in_block != 0 || lines.outputs % lines.out_block != 0;
    Finish(lines.inputs, lines.outputs, NumWeights({&plan, nullptr}));
  }

  explicit StripTables(const GroupPlan& plan) {
    const GroupLines& lines = plan.lines(kTranspose);
    for (int64_t line = 0; line < lines.size(); ++line) {
      const auto ids = lines.output_ids.begin() + line * kGroupLineWidth;
      const std::vector<int64_t> outputs(ids, std::find(ids, ids + kGroupLineWidth, -1));
      const GroupTerm* const end = lines.terms.data() + lines.starts[line + 1];
      for (const GroupTerm* term = lines.terms.data() + lines.starts[line]; term != end;) {
        term = AddTerms(lines, term, end, outputs.size());
      }
      EndStrip(StoreIndices(outputs));
    }
    Finish(lines.inputs, lines.outputs, plan.num_weights());
  }

  const Strips& view() const { return view_; }

  size_t bytes() const {
    size_t total =
        sizeof(Strips::Strip) * strips_.capacity() + sizeof(Strips::Piece) * pieces_.capacity();
    for (const auto& list : lists_) total += sizeof list + sizeof(int64_t) * list.capacity();
    return total;
  }

 private:
  void AddBlock(const BlockLines& lines, BlockEntry entry, Indices columns) {
    const int64_t first = int64_t{entry.source} * lines.in_block;
    const int64_t depth = std::min<int64_t>(lines.in_block, lines.inputs - first);
    const int64_t start = int64_t{entry.block} * lines.in_block * lines.out_block;
    const int64_t row_step = kTranspose ? 1 : lines.out_block;
    for (int64_t row = 0; row < depth; row += Strips::kSide) {
      const int64_t rows = std::min(Strips::kSide, depth - row);
      AddPiece({first + row, rows, nullptr},
               {start + row * row_step, rows, row_step, columns, kTranspose ? lines.in_block : 1});
    }
  }

  // Makes a piece of the first terms, which are of one group, and returns the next.
  const GroupTerm* AddTerms(const GroupLines& lines, const GroupTerm* first, const GroupTerm* end,
                            int64_t width) {
    std::vector<int64_t> inputs;
    const GroupTerm* term = first;
    for (; term != end && term->map == first->map && term - first < Strips::kSide; ++term) {
      inputs.push_back(term->input);
    }
    const int64_t rows = term - first;
    const int32_t* const map = lines.columns.data() + first->map;
    // Evenly spaced columns need no list.
    const int64_t step = width > 1 ? map[1] - map[0] : 1;
    const bool even = std::adjacent_find(map, map + width, [step](int32_t a, int32_t b) {
                        return b - a != step;
                      }) == map + width;
    AddPiece(
        StoreIndices(inputs),
        {first->weight + (even ? map[0] : 0), rows, rows > 1 ? first[1].weight - first->weight : 1,
         even ? Indices{0, width, nullptr} : StoreIndices({map, map + width}), even ? step : 1});
    return term;
  }

  // Consecutive indices become a range. Any others are kept as a list that this object owns.
  Indices StoreIndices(const std::vector<int64_t>& list) {
    const auto count = static_cast<int64_t>(list.size());
    const auto gap = [](int64_t a, int64_t b) { return b != a + 1; };
    if (std::adjacent_find(list.begin(), list.end(), gap) == list.end()) {
      return {list[0], count, nullptr};
    }
    return {0, count, lists_.emplace_back(list).data()};
  }

  void AddPiece(Indices inputs, MatrixView weights) {
    pieces_.push_back({static_cast<int64_t>(strips_.size()), inputs, weights});
  }

  void EndStrip(Indices outputs) {
    const int64_t begin = strips_.empty() ? 0 : strips_.back().end;
    strips_.push_back({outputs, begin, static_cast<int64_t>(pieces_.size())});
    view_.widest = std::max(view_.widest, outputs.count);
  }

  void Finish(int64_t inputs, int64_t outputs, int64_t weights) {
    pieces_.shrink_to_fit();
    view_.inputs = inputs, view_.outputs = outputs, view_.tap_weights = weights;
    view_.num_strips = strips_.size(), view_.strips = strips_.data();
    view_.num_pieces = pieces_.size(), view_.pieces = pieces_.data();
  }

  std::deque<std::vector<int64_t>> lists_;
  std::vector<Strips::Strip> strips_;
  std::vector<Strips::Piece> pieces_;
  Strips view_{};
};

}  // namespace

const Strips& StripsOf(const Connections& connections, bool transpose) {
  return *VisitPlan(connections, [transpose](const auto& plan) {
    return transpose ? &Plan::Extension<StripTables<true>>(plan).view()
                     : &Plan::Extension<StripTables<false>>(plan).view();
  });
}

}  // namespace tfbs::cpu
