// With n the normalised row and g = dy * gain, the norm's input gradient is
//   rstd * (g - mean(g) - n * mean(g * n)),   without mean(g) for an RMS norm.
#include "cuda/kernels/norm_rows.cuh"

namespace tfbs::cuda {

inline constexpr uint32_t kNan = 0x7FFFFFFF;

// Enough to do the gradient of any part of one row.
template <class T, bool kFused>
struct RowGrad {
  // The saved mean is rounded, which shows only in float32 data; mean(n) then gives its error.
  static constexpr bool kCorrects = kFused || sizeof(T) == 4;
  static constexpr int kSums = kCorrects ? 3 : 2;

  const NormGradArgs& a;
  float mean = 0, rstd = 0;
  float mean_g = 0, mean_gn = 0, mean_n = 0;

  TFBS_DEVICE void Load(int64_t row) {
    if (a.mean) mean = a.mean.as<const float>()[row];
    rstd = a.rstd.as<const float>()[row];
  }

  // Turns what was saved into n, and takes dy through the ReLU.
  template <int N>
  TFBS_DEVICE void Prepare(const float (&gain)[N], const float (&beta)[N], float (&saved)[N],
                           float (&dy)[N]) const {
    if (kFused && a.from_output) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        saved[i] = GainIsLost(gain[i], beta[i], a.dy.dtype)
                       ? __uint_as_float(kNan)
                       : __fdividef(saved[i] - beta[i], gain[i]);
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < N; ++i) saved[i] = (saved[i] - mean) * rstd;
    if (kFused && a.spec.relu) {
#pragma unroll
      for (int i = 0; i < N; ++i) dy[i] = (saved[i] - mean_n) * gain[i] + beta[i] > 0 ? dy[i] : 0;
    }
  }

  // The ReLU's mask must be the forward pass's, so there the error is found in a pass of its own.
  TFBS_DEVICE bool corrects_first() const { return kFused && a.spec.relu && a.mean; }

  template <int N>
  TFBS_DEVICE void AccumulateError(const float (&saved)[N], float (&sum)[1]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) sum[0] += (saved[i] - mean) * rstd;
  }

  template <int N>
  TFBS_DEVICE void Accumulate(const float (&gain)[N], const float (&n)[N], const float (&dy)[N],
                              float (&sums)[kSums]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float g = dy[i] * gain[i];
      sums[0] += g, sums[1] += g * n[i];
      if constexpr (kCorrects) sums[2] += n[i];
    }
  }

  TFBS_DEVICE void Finish(const float (&sums)[kSums], float inverse_width) {
    if (a.spec.kind == NormKind::kLayer) mean_g = sums[0] * inverse_width;
    if constexpr (kCorrects) {
      if (a.mean) mean_n = sums[2] * inverse_width;
    }
    mean_gn = sums[1] * inverse_width - mean_n * mean_g;
  }

  // Writes dx and dresidual, and adds to the sums for dgamma, dbeta and, if fused, dbias.
  template <int N, int K>
  TFBS_DEVICE void Emit(int64_t index, uint64_t key, const float (&gain)[N], const float (&n)[N],
                        const float (&dy)[N], float (&sums)[K][N]) const {
    float dx[N] = {};
    if (kFused && a.dtotal) LoadEither<T>(a.dtotal, index, dx);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float exact = kCorrects ? n[i] - mean_n : n[i];
      dx[i] += rstd * (dy[i] * gain[i] - mean_g - exact * mean_gn);
      sums[0][i] += dy[i] * exact, sums[1][i] += dy[i];
    }
    if constexpr (kFused) {
      if (a.dresidual) StoreEither<T>(a.dresidual, index, dx);
      if (a.spec.dropout) Drop(a.spec.dropout, key, index, dx);
#pragma unroll
      for (int i = 0; i < N; ++i) sums[2][i] += dx[i];
    }
    Store(a.dx.as<T>() + index, dx);
  }
};

// Adds up the teams' sums in turn, in the first slot, and writes the block's partial rows.
template <int N, int kVectors, int K>
TFBS_DEVICE void WritePartials(const ResidentThread<N>& thread, float* const* partials,
                               float (&sums)[kVectors][K][N]) {
  const int64_t base = (thread.block * thread.spec.groups + thread.group) * thread.width;
#pragma unroll
  for (int k = 0; k < K; ++k) {
    if (!partials[k]) continue;
    for (int turn = 0; turn < thread.teams; ++turn) {
      __syncthreads();
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        const int column = thread.Column(v);
        if (turn != thread.team_index || column >= thread.width) continue;
        float total[N] = {};
        if (turn > 0) thread.Get(0, column, total);
#pragma unroll
        for (int i = 0; i < N; ++i) total[i] += sums[v][k][i];
        if (turn + 1 < thread.teams) {
          thread.Set(0, column, total);
        } else {
          Store(partials[k] + base + column, total);
        }
      }
    }
  }
}

// Rows stay packed as they were loaded, and are converted again for the second pass: registers are
// scarcer here than arithmetic.
template <class T, int N, int kElements, bool kFused>
TFBS_DEVICE void GradResident(const ResidentGradParameters& p) {
  constexpr int kVectors = kElements / N;
  using Row = RowGrad<T, kFused>;
  const NormGradArgs& a = p.args;
  const NormSpec& spec = a.spec;
  const ResidentThread<N> thread(spec, p.grid);
  const bool needs_beta = kFused && a.beta && (a.from_output || spec.relu);
  thread.Stage(0, Parameter<T>{a.gamma, 1, spec.gamma_offset});
  if (needs_beta) thread.Stage(1, Parameter<T>{a.beta});
  __syncthreads();

  const uint64_t key = kFused && spec.dropout ? DropoutKey(spec.dropout) : 0;
  const float inverse_width = 1.0f / thread.width;
  const bool wide_saved = kFused && sizeof(T) == 2 && a.saved.dtype == DType::kFloat32;
  TeamReducer reducer(p.grid.team);
  float column_sums[kVectors][kFused ? 3 : 2][N] = {};
  thread.ForEachRow([&](uint32_t row, int64_t base, int width, bool has_next) {
    const auto for_each = [&](const auto& visit) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        if (thread.Column(v) < width) visit(v, thread.Column(v));
      }
    };

    // A float32 total beside 16-bit data takes twice the words.
    Vector<T, N> dy[kVectors] = {};
    Vector<float, N> saved[kVectors] = {};
    for_each([&](int v, int column) {
      dy[v] = Vector<T, N>::Load(a.dy.as<const T>() + base + column);
      if (wide_saved) {
        saved[v] = Vector<float, N>::Load(a.saved.as<const float>() + base + column);
      } else {
        CopyWords(Vector<T, N>::Load(a.saved.as<const T>() + base + column), saved[v]);
      }
    });
    Row grad{a};
    if (width > 0) grad.Load(row);
    if (has_next) {
      thread.ForNextRow(base, sizeof(T), [&](int64_t index) {
        Prefetch(a.dy.as<const T>() + index);
        Prefetch(a.saved, index);
        if (kFused) Prefetch(a.dtotal, index);
      });
    }
    const auto unpack_saved = [&](int v, float (&values)[N]) {
      Vector<T, N> narrow;
      CopyWords(saved[v], narrow);
      wide_saved ? saved[v].Unpack(values) : narrow.Unpack(values);
    };
    const auto prepared = [&](const auto& visit) {
      for_each([&](int v, int column) {
        float gain[N], beta[N] = {}, n[N], g[N];
        thread.Get(0, column, gain);
        if (needs_beta) thread.Get(1, column, beta);
        unpack_saved(v, n);
        dy[v].Unpack(g);
        grad.Prepare(gain, beta, n, g);
        visit(v, column, gain, n, g);
      });
    };

    if (grad.corrects_first()) {
      float error[1] = {};
      for_each([&](int v, int) {
        float values[N];
        unpack_saved(v, values);
        grad.AccumulateError(values, error);
      });
      reducer.Reduce<Sum>(error);
      grad.mean_n = error[0] * inverse_width;
    }
    float sums[Row::kSums] = {};
    prepared([&](int, int, auto& gain, auto& n, auto& g) { grad.Accumulate(gain, n, g, sums); });
    reducer.Reduce<Sum>(sums);
    grad.Finish(sums, inverse_width);
    prepared([&](int v, int column, auto& gain, auto& n, auto& g) {
      grad.Emit(base + column, key, gain, n, g, column_sums[v]);
    });
  });
  WritePartials(thread, p.partials, column_sums);
}

// Reads N features of a streamed row, as RowGrad's Accumulate and Emit take them.
template <class T, int N>
TFBS_DEVICE void Fetch(const RowGrad<T, true>& grad, int64_t feature, int64_t index,
                       float (&gain)[N], float (&n)[N], float (&dy)[N]) {
  const NormGradArgs& a = grad.a;
  float beta[N] = {};
  Load(a.dy.as<const T>() + index, dy);
  LoadEither<T>(a.saved, index, n);
  Parameter<T>{a.gamma, 1, a.spec.gamma_offset}.Get(feature, gain);
  if (a.from_output || a.spec.relu) Parameter<T>{a.beta}.Get(feature, beta);
  grad.Prepare(gain, beta, n, dy);
}

template <class T, int N>
TFBS_DEVICE void GradMeans(const StreamedGradParameters& p) {
  const NormGradArgs& a = p.args;
  const StreamedThread<N> thread(a.spec, p.grid);
  const float inverse_width = 1.0f / a.spec.width;
  RowGrad<T, true> grad{a};
  if (thread.active) grad.Load(thread.row);
  if (grad.corrects_first()) {
    float error[1] = {};
    thread.ForEach([&](int64_t, int64_t index) {
      float saved[N];
      LoadEither<T>(a.saved, index, saved);
      grad.AccumulateError(saved, error);
    });
    ReduceStrided<Sum>(error, thread.lanes);
    grad.mean_n = error[0] * inverse_width;
  }
  float sums[3] = {};
  thread.ForEach([&](int64_t feature, int64_t index) {
    float gain[N], n[N], dy[N];
    Fetch(grad, feature, index, gain, n, dy);
    grad.Accumulate(gain, n, dy, sums);
  });
  ReduceStrided<Sum>(sums, thread.lanes);
  grad.Finish(sums, inverse_width);
  if (!thread.leads()) return;
  float* means = p.means + 3 * thread.row;
  means[0] = grad.mean_g, means[1] = grad.mean_gn, means[2] = grad.mean_n;
}

template <class T, int N>
TFBS_DEVICE void GradColumns(const StreamedGradParameters& p) {
  const NormGradArgs& a = p.args;
  const uint64_t key = a.spec.dropout ? DropoutKey(a.spec.dropout) : 0;
  const int64_t group = FirstFeature<N>(p.columns) / a.spec.width;
  SweepColumns<N, 3>(p.columns, [&](int64_t feature, int64_t position, int64_t index, auto& sums) {
    const int64_t row = position * a.spec.groups + group;
    const float* means = p.means + 3 * row;
    RowGrad<T, true> grad{a, 0, 0, means[0], means[1], means[2]};
    grad.Load(row);
    float gain[N], n[N], dy[N];
    Fetch(grad, feature, index, gain, n, dy);
    grad.Emit(index, key, gain, n, dy, sums);
  });
}

TFBS_NORM_BACKWARD_KERNELS(TFBS_DEFINE_KERNEL)

}  // namespace tfbs::cuda
