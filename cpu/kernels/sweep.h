// Sweeps, which the norms are made of: passes over a tile, a few rows that stay in the cache.
//
// A kernel states each sweep once, and the tile decides which way the lanes run: along a row where
// it is contiguous (RowTile), and across rows otherwise (StridedTile). Map is a sweep that writes
// elements, and Reduce is one that gives values for each row.
//
// Both take a function `prepare(row)`. It reads the per-row values that it needs with
// `row(values)`, and returns the body of the sweep. The body is then called with a Place for each
// vector. This scales each row of x by its own factor:
//
//   tile.Map([&](auto row) {
//     return [=, factor = row(factors)](auto at) { at.Set(y, at.Get(x) * factor); };
//   });
#ifndef TFBS_CPU_KERNELS_SWEEP_H_
#define TFBS_CPU_KERNELS_SWEEP_H_

#include "cpu/kernels/sweep_jobs.h"
#include "cpu/simd/simd.h"

namespace tfbs::cpu::TFBS_ISA {

// A value for each row of a tile.
struct PerRow {
  Vec& operator[](int vector) { return vectors[vector]; }
  const Vec& operator[](int vector) const { return vectors[vector]; }
  float* data() { return reinterpret_cast<float*>(vectors); }
  const float* data() const { return reinterpret_cast<const float*>(vectors); }

  Vec vectors[Grid::kMaxTileRows / kLanes];
};

// The rows of Partials that one task adds into.
struct FeatureSums {
  FeatureSums(const Partials& partials, int64_t task) {
    for (int k = 0; k < Partials::kMaxSums; ++k) {
      rows[k] = partials.sums[k] ? partials.sums[k] + task * partials.stride : nullptr;
      if (rows[k]) __builtin_memset(rows[k], 0, partials.features * sizeof(float));
    }
  }
  FeatureSums() = default;

  FeatureSums Without(int k) const {
    FeatureSums rest = *this;
    rest.rows[k] = nullptr;
    return rest;
  }

  float* rows[Partials::kMaxSums] = {};
};

// One vector's place in a tile, through which a sweep's body reads and writes tensors.
template <class Count, bool kStrided>
struct Place {
  template <class T>
  Vec Get(const T* tensor) const {
    return Load(tensor + offset, count);
  }
  template <class T>
  void Set(T* tensor, Vec v) const {
    Store(tensor + offset, v, count);
  }
  // Fetches the same place in the next tile.
  template <class T>
  void Expect(const T* tensor) const {
    Prefetch(tensor, (offset + ahead) * sizeof(T));
  }
  // Fetches this place, which a later sweep over the tile will reach.
  template <class T>
  void Reserve(const T* tensor) const {
    Prefetch(tensor, offset * sizeof(T));
  }
  Vec Parameter(const float* parameter) const {
    return kStrided ? Splat(parameter[feature]) : Load(parameter + feature, count);
  }
  // Zeroes the lanes that lie past the end.
  Vec Valid(Vec v) const { return Keep(v, count); }
  // Adds to per-feature sum k, such as a parameter's gradient, if that sum is wanted.
  void AddToFeature(int k, Vec v) const {
    if (TFBS_RARELY(!sums.rows[k])) return;
    if (kStrided) {
      lane_sums[k] += Valid(v);
    } else {
      Store(sums.rows[k] + feature, Load(sums.rows[k] + feature, count) + v, count);
    }
  }

  int64_t offset, feature;
  Count count;
  int64_t ahead;
  FeatureSums sums;
  Vec* lane_sums;
};

struct Plus {
  Vec operator()(int, Vec a, Vec b) const { return a + b; }
};

// Where a tile lies. Statistics are at first_statistic + row * statistic_step.
struct TileShape {
  int vectors() const { return CeilDiv(rows, kLanes); }

  void Read(const float* statistics, PerRow& values) const {
    values[vectors() - 1] = Vec{};
    for (int i = 0; i < rows; ++i) values.data()[i] = statistics[Statistic(i)];
  }
  void Write(const PerRow& values, float* statistics) const {
    for (int i = 0; i < rows; ++i) statistics[Statistic(i)] = values.data()[i];
  }
  int64_t Statistic(int row) const { return first_statistic + row * statistic_step; }

  int rows;
  int64_t width, offset, first_feature;
  int64_t first_statistic, statistic_step;
};

class RowTile : public TileShape {
 public:
  RowTile(const Grid& grid, int64_t tile) : features_(grid.groups * grid.width) {
    first_statistic = tile * grid.tile_rows;
    statistic_step = 1;
    rows = Min(grid.tile_rows, grid.outer * grid.groups - first_statistic);
    width = grid.width;
    offset = first_statistic * width;
    first_feature = grid.groups > 1 ? first_statistic % grid.groups * width : 0;
  }

  template <class Prepare>
  void Map(Prepare prepare, const FeatureSums sums = {}) const {
    const int64_t size = width, ahead = rows * width;
    ForRows([&](int, int64_t start, int64_t feature, auto row) {
      const auto body = prepare(row);
      ForVectors(size, [&](int64_t i, auto n) {
        body(Place<decltype(n), false>{start + i, feature + i, n, ahead, sums, nullptr});
      });
    });
  }

  // body(place, partial) folds into kResults vectors, which start as zero. Two partial results
  // for results[k] meet in combine(k, a, b).
  template <int kResults, class Combine, class Prepare>
  void Reduce(PerRow (&results)[kResults], Combine combine, Prepare prepare,
              const FeatureSums sums = {}) const {
    // Summing run by run keeps the rounding error of a very wide row small.
    constexpr int64_t kRun = 256 * kLanes;
    const int64_t size = width, ahead = rows * width;
    for (PerRow& result : results) result[vectors() - 1] = Vec{};
    ForRows([&](int index, int64_t start, int64_t feature, auto row) {
      const auto body = prepare(row);
      const auto at = [&](int64_t i, auto n) {
        return Place<decltype(n), false>{start + i, feature + i, n, ahead, sums, nullptr};
      };
      Vec totals[kResults] = {};
      for (int64_t i = 0; i < size;) {
        const int64_t end = Min(i + kRun, size);
        Vec even[kResults] = {}, odd[kResults] = {};
        for (; i + 2 * kLanes <= end; i += 2 * kLanes) {
          body(at(i, Full{}), even);
          body(at(i + kLanes, Full{}), odd);
        }
        for (; i < end; i += kLanes) body(at(i, Lanes(end - i)), even);
#pragma GCC unroll 4
        for (int k = 0; k < kResults; ++k)
          totals[k] = combine(k, totals[k], combine(k, even[k], odd[k]));
      }
#pragma GCC unroll 4
      for (int k = 0; k < kResults; ++k) {
        results[k].data()[index] = Fold(totals[k], [=](Vec a, Vec b) { return combine(k, a, b); });
      }
    });
  }

 private:
  template <class Visit>
  void ForRows(Visit visit) const {
    int64_t feature = first_feature;
    for (int i = 0; i < rows; ++i) {
      visit(i, offset + i * width, feature,
            [i](const PerRow& values) { return Splat(values.data()[i]); });
      feature = feature + width == features_ ? 0 : feature + width;
    }
  }

  int64_t features_;
};

class StridedTile : public TileShape {
 public:
  StridedTile(const Grid& grid, int64_t tile) : inner_(grid.inner) {
    const int64_t tiles = CeilDiv(grid.inner, grid.tile_rows);
    const int64_t plane = tile / tiles, first = tile % tiles * grid.tile_rows;
    rows = Min(grid.tile_rows, grid.inner - first);
    width = grid.width;
    offset = plane * width * grid.inner + first;
    first_feature = plane % grid.groups * width;
    first_statistic =
        (plane / grid.groups * grid.inner + first) * grid.groups + plane % grid.groups;
    statistic_step = grid.groups;
  }

  template <class Prepare>
  void Map(Prepare prepare, const FeatureSums sums = {}) const {
    ForSlabs(0, width, sums, [&](int, auto row, auto for_places) { for_places(prepare(row)); });
  }

  template <int kResults, class Combine, class Prepare>
  void Reduce(PerRow (&results)[kResults], Combine combine, Prepare prepare,
              const FeatureSums sums = {}) const {
    constexpr int64_t kRun = 128 * kSlab;  // as in RowTile
    const auto clear = [&](PerRow& values) {
      __builtin_memset(&values, 0, vectors() * sizeof(Vec));
    };
    for (PerRow& result : results) clear(result);
    for (int64_t begin = 0; begin < width; begin += kRun) {
      PerRow run[kResults];
      for (PerRow& values : run) clear(values);
      ForSlabs(begin, Min(begin + kRun, width), sums, [&](int v, auto row, auto for_places) {
        const auto body = prepare(row);
        Vec partial[kResults] = {};
        for_places([&](auto place) { body(place, partial); });
#pragma GCC unroll 4
        for (int k = 0; k < kResults; ++k) run[k][v] = combine(k, run[k][v], partial[k]);
      });
      for (int k = 0; k < kResults; ++k) {
        for (int v = 0; v < vectors(); ++v) results[k][v] = combine(k, results[k][v], run[k][v]);
      }
    }
  }

 private:
  // A slab is this many features, each a stream that the processor's prefetcher can follow.
  static constexpr int kSlab = 8;

  template <class Visit>
  void ForSlabs(int64_t begin, int64_t end, const FeatureSums sums, Visit visit) const {
    const int64_t stride = inner_, ahead = rows;
    for (int64_t slab = begin; slab < end; slab += kSlab) {
      const int height = Min<int64_t>(kSlab, end - slab);
      const int64_t feature = first_feature + slab;
      Vec lane_sums[kSlab][Partials::kMaxSums];
      const auto for_sums = [&](auto act) {
#pragma GCC unroll 4
        for (int k = 0; k < Partials::kMaxSums; ++k) {
          for (int i = 0; sums.rows[k] && i < height; ++i) {
            act(lane_sums[i][k], sums.rows[k][feature + i]);
          }
        }
      };
      for_sums([](Vec& lanes, float&) { lanes = Vec{}; });
      for (int v = 0; v < vectors(); ++v) {
        const int64_t start = offset + slab * stride + v * kLanes;
        const int count = Lanes(rows - v * kLanes);
        const auto for_places = [&](auto body) {
          for (int i = 0; i < height; ++i) {
            body(Place<int, true>{start + i * stride, feature + i, count, ahead, sums,
                                  lane_sums[i]});
          }
        };
        visit(v, [v](const PerRow& values) { return values[v]; }, for_places);
      }
      for_sums([](Vec& lanes, float& sum) { sum += Sum(lanes); });
    }
  }

  int64_t inner_;
};

// Calls visit(tile) on each tile of a task.
template <class Visit>
void ForTiles(const Grid& grid, int64_t task, Visit visit) {
  const int64_t end = Min((task + 1) * grid.task_tiles, grid.tiles);
  for (int64_t tile = task * grid.task_tiles; tile < end; ++tile) {
    if (grid.inner == 1) {
      visit(RowTile(grid, tile));
    } else {
      visit(StridedTile(grid, tile));
    }
  }
}

}  // namespace tfbs::cpu::TFBS_ISA

#endif  // TFBS_CPU_KERNELS_SWEEP_H_
