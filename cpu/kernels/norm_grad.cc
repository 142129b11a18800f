// The gradient of the norms. With n the normalised value and g = dy * gain, the input's is
// rstd * (g - mean(g) - n * mean(g * n)), without mean(g) for RMS norm.
#include <type_traits>

#include "cpu/kernels/build.h"
#include "cpu/kernels/dropout.h"
#include "cpu/kernels/norm_common.h"

namespace tfbs::cpu::TFBS_ISA {
namespace {

// Reads the saved statistics. The shift was not saved, so it is computed again for the rows whose
// mean is larger than their spread.
template <class U, class Tile>
void RecoverStatistics(const NormGradArgs& args, const Tile& tile, RowStatistics& statistics) {
  const int vectors = tile.vectors();
  tile.Read(args.rstd.as<const float>(), statistics.rstd);
  for (int v = 0; v < vectors; ++v) statistics.mean[v] = statistics.shift[v] = Vec{};
  if (!args.mean) return;
  tile.Read(args.mean.as<const float>(), statistics.mean);
  const auto coarse = [&](int v) { return Abs(statistics.mean[v]) * statistics.rstd[v] > 1.0f; };
  Ints any{};
  for (int v = 0; v < vectors; ++v) any |= coarse(v);
  if (!Any(any)) return;
  PerRow moments[2];
  Moments<true>(tile, args.saved.as<const U>(), &statistics.mean, moments);
  for (int v = 0; v < vectors; ++v) {
    statistics.shift[v] = coarse(v) ? -moments[0][v] * statistics.rstd[v] : Vec{};
  }
}

template <bool kFromOutput, class T, class U>
using Saved = std::conditional_t<kFromOutput, T, U>;

struct GradTerms {
  Vec normalised, dy, g;  // dy is after the relu
};

// Gives terms(place) for a row.
template <bool kFromOutput, class T, class U, class Row>
auto GradTermsOf(const NormGradJob& job, const RowStatistics& statistics, Row row) {
  const T* dy = job.args.dy.as<const T>();
  const U* saved = job.args.saved.as<const U>();
  return [=, normalize = statistics.Normalizer(row), gain = job.gain, beta = job.beta,
          inverse_gain = job.inverse_gain, relu = job.args.spec.relu](auto at) {
    Vec n = at.Get(saved), d = at.Get(dy);
    if (kFromOutput) {
      if (beta) n -= at.Parameter(beta);
      n *= at.Parameter(inverse_gain);
    } else {
      n = normalize(n);
      if (TFBS_RARELY(relu)) d = Affine(at, n, gain, beta) > 0.0f ? d : Vec{};
    }
    return GradTerms{n, d, d * at.Parameter(gain)};
  };
}

// The means of g and of g * n, and the tile's share of dgamma and dbeta.
template <bool kFromOutput, class T, class U, class Tile>
TFBS_LOOP void GradMeans(const NormGradJob& job, const Tile tile, const RowStatistics& statistics,
                         const FeatureSums& sums, PerRow (&means)[2]) {
  const T* dx = job.args.dx.as<const T>();
  const U* dtotal = Optional<const U>(job.args.dtotal);
  const auto prepare = [&](auto row) {
    return [=, terms = GradTermsOf<kFromOutput, T, Saved<kFromOutput, T, U>>(job, statistics, row)](
               auto at, Vec* partial) {
      const GradTerms t = terms(at);
      at.Reserve(dx);
      if (TFBS_RARELY(dtotal)) at.Reserve(dtotal);
      const Vec n = at.Valid(t.normalised);
      partial[0] += t.g;
      partial[1] = Fma(t.g, n, partial[1]);
      at.AddToFeature(NormGradJob::kDgamma, t.dy * n);
      at.AddToFeature(NormGradJob::kDbeta, t.dy);
    };
  };
  tile.Reduce(means, Plus{}, prepare, sums.Without(NormGradJob::kDbias));
  const float width = tile.width;
  for (int v = 0; v < tile.vectors(); ++v) {
    means[0][v] = job.args.spec.kind == NormKind::kLayer ? means[0][v] / width : Vec{};
    means[1][v] /= width;
  }
}

template <bool kFromOutput, class T, class U, class Tile>
TFBS_LOOP void WriteGradients(const NormGradJob& job, const Tile tile,
                              const RowStatistics& statistics, const FeatureSums& sums,
                              const PerRow (&means)[2]) {
  const NormGradArgs& args = job.args;
  const T* dy = args.dy.as<const T>();
  const auto* saved = args.saved.as<const Saved<kFromOutput, T, U>>();
  const U* dtotal = Optional<const U>(args.dtotal);
  T* dx = args.dx.as<T>();
  U* dresidual = Optional<U>(args.dresidual);
  const bool has_dbias{args.dbias};
  const Dropper drop(args.spec.dropout);
  const auto prepare = [&](auto row) {
    return [=, terms = GradTermsOf<kFromOutput, T, Saved<kFromOutput, T, U>>(job, statistics, row),
            rstd = row(statistics.rstd), mean_g = row(means[0]), mean_gn = row(means[1])](auto at) {
      at.Expect(dy);
      at.Expect(saved);
      const GradTerms t = terms(at);
      Vec g = Fma(t.normalised, -mean_gn, t.g - mean_g) * rstd;
      if (TFBS_RARELY(dtotal)) g += at.Get(dtotal);
      if (TFBS_RARELY(dresidual)) at.Set(dresidual, g);
      g = drop(g, at.offset);
      at.Set(dx, g);
      if (TFBS_RARELY(has_dbias)) at.AddToFeature(NormGradJob::kDbias, g);
    };
  };
  tile.Map(prepare, sums.Without(NormGradJob::kDgamma).Without(NormGradJob::kDbeta));
}

}  // namespace

void NormGrad(const NormGradJob& job, int64_t task, int) {
  const NormGradArgs& args = job.args;
  const FeatureSums sums(job.partials, task);
  const DType total = args.dresidual ? args.dresidual.dtype : args.dy.dtype;
  WithNormTypes(args.dy.dtype, total, [&](auto type, auto total_type) {
    using T = decltype(type);
    using U = decltype(total_type);
    ForTiles(job.grid, task, [&](const auto& tile) {
      RowStatistics statistics;
      PerRow means[2];
      RecoverStatistics<U>(args, tile, statistics);
      const auto sweep = [&](auto from_output) {
        GradMeans<from_output, T, U>(job, tile, statistics, sums, means);
        WriteGradients<from_output, T, U>(job, tile, statistics, sums, means);
      };
      args.from_output ? sweep(std::true_type{}) : sweep(std::false_type{});
    });
  });
}

}  // namespace tfbs::cpu::TFBS_ISA
