// Gather and Scatter, with a fast path for views whose rows are contiguous.
#include "cpu/kernels/matrix_view.h"

#include "cpu/kernels/pack.h"

namespace tfbs::cpu::TFBS_ISA {
namespace {

bool HasWholeRows(const MatrixView& view) { return !view.lanes.list && view.lane_step == 1; }

// Loads lanes `first` to `first + count` of a row one by one, since they are not neighbours.
template <class T>
TFBS_INLINE Vec LoadApart(const T* row, const MatrixView& view, int64_t first, int count) {
  T values[kLanes] = {};
  for (int j = 0; j < count; ++j) values[j] = row[view.lanes[first + j] * view.lane_step];
  return Load(values);
}

template <class T>
TFBS_LOOP void GatherAs(const T* row, const MatrixView from, float* to, int64_t step) {
  const bool whole = HasWholeRows(from);
  for (int64_t r = 0; r < from.rows; ++r, row += from.row_step, to += step) {
    if (whole) {
      const T* const in = row + from.lanes.first;
      ForVectors(from.lanes.count, [=](int64_t i, auto n) { Store(to + i, Load(in + i, n)); });
      continue;
    }
    for (int64_t i = 0; i < from.lanes.count; i += kLanes) {
      Store(to + i, LoadApart(row, from, i, Lanes(from.lanes.count - i)));
    }
  }
}

template <class T>
TFBS_LOOP void ScatterAs(const float* from, int64_t step, T* row, const MatrixView to, bool add) {
  const bool whole = HasWholeRows(to);
  for (int64_t r = 0; r < to.rows; ++r, row += to.row_step, from += step) {
    if (whole) {
      T* const out = row + to.lanes.first;
      ForVectors(to.lanes.count, [=](int64_t i, auto n) {
        Store(out + i, add ? Load(from + i) + Load(out + i, n) : Load(from + i), n);
      });
      continue;
    }
    for (int64_t i = 0; i < to.lanes.count; i += kLanes) {
      const int count = Lanes(to.lanes.count - i);
      T values[kLanes];
      Store(values, add ? Load(from + i) + LoadApart(row, to, i, count) : Load(from + i));
      for (int j = 0; j < count; ++j) row[to.lanes[i + j] * to.lane_step] = values[j];
    }
  }
}

}  // namespace

void Gather(Input array, const MatrixView& from, float* to, int64_t step) {
  if (!from.lanes.list && from.lane_step != 1 && from.row_step == 1) {
    const int64_t start = from.offset + from.lanes.first * from.lane_step;
    return PackColumns({array, start, from.lane_step, from.lanes.count, from.rows}, to, step);
  }
  WithType(array.dtype, [&](auto type) {
    GatherAs(array.as<const decltype(type)>() + from.offset, from, to, step);
  });
}

void Scatter(const float* from, int64_t step, Output array, const MatrixView& to, bool add) {
  WithType(array.dtype, [&](auto type) {
    ScatterAs(from, step, array.as<decltype(type)>() + to.offset, to, add);
  });
}

}  // namespace tfbs::cpu::TFBS_ISA
