#include "cuda/kernels/activation.cuh"
#include "cuda/kernels/norm_rows.cuh"

namespace tfbs::cuda {

template <int N>
TFBS_DEVICE void Add(float (&values)[N], const float (&more)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) values[i] += more[i];
}

// Adds the residual, and rounds the values as the total will be stored.
template <class T, int N>
TFBS_DEVICE void FinishTotal(const NormArgs& a, int64_t index, float (&values)[N]) {
  if (a.residual) {
    float residual[N];
    LoadEither<T>(a.residual, index, residual);
    Add(values, residual);
  }
  if (a.total.dtype != DType::kFloat32) Vector<T, N>::Round(values).Unpack(values);
}

// A row's statistics. The mean of the centred values is the rounding error of the first mean,
// which would otherwise swamp a row whose mean is far larger than its spread.
struct Moments {
  float mean = 0, correction = 0, rstd = 0;

  template <int N>
  TFBS_DEVICE void Accumulate(const float (&values)[N], float (&sums)[2]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float centred = values[i] - mean;
      sums[0] += centred, sums[1] += centred * centred;
    }
  }

  TFBS_DEVICE void Finish(const NormArgs& a, const float (&sums)[2], float inverse_width) {
    if (a.spec.kind == NormKind::kLayer) correction = sums[0] * inverse_width;
    rstd = rsqrtf(Relu(sums[1] * inverse_width - correction * correction) + a.epsilon);
  }

  TFBS_DEVICE void Store(const NormArgs& a, int64_t row) const {
    if (a.mean) a.mean.as<float>()[row] = mean + correction;
    a.rstd.as<float>()[row] = rstd;
  }

  template <int N>
  TFBS_DEVICE void Normalize(const float (&gain)[N], const float (&beta)[N],
                             float (&values)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values[i] = (values[i] - mean - correction) * rstd * gain[i] + beta[i];
    }
  }
};

template <int N>
TFBS_DEVICE void Smooth(const float (&smooth)[N], float (&values)[N], float (&largest)[1]) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    values[i] *= smooth[i];
    largest[0] = MaxMagnitude()(largest[0], values[i]);
  }
}

struct Quantizer {
  const NormArgs& a;
  float scale, boost, factor;

  TFBS_DEVICE Quantizer(const NormArgs& a, float largest) : a(a) {
    const float limit = a.quantized.dtype == DType::kInt8 ? 127 : 448;
    scale = largest / limit;
    boost = largest < 1e-30f ? 0x1p64f : 1;  // or the reciprocal would overflow
    factor = largest == 0 ? 0 : limit / (largest * boost);
  }

  template <int N>
  TFBS_DEVICE void Store(int64_t index, const float (&values)[N]) const {
    Vector<int8_t, N> bytes{};
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      const float low = values[i] * boost * factor, high = values[(i + 1) % N] * boost * factor;
      const uint32_t pair = a.quantized.dtype == DType::kInt8
                                ? (__float2int_rn(low) & 0xFF) | (__float2int_rn(high) & 0xFF) << 8
                                : PackFloat8Pair(low, high);
      bytes.words[i / 4] |= pair << (i % 4 * 8);
    }
    bytes.Store(a.quantized.as<int8_t>() + index);
  }
};

template <class T, int N, int kElements, bool kFused>
TFBS_DEVICE void NormResident(const NormParameters<ResidentGrid>& p) {
  constexpr int kVectors = kElements / N;
  const NormArgs& a = p.args;
  const NormSpec& spec = a.spec;
  const ResidentThread<N> thread(spec, p.grid);
  // Only the parameters that are present take a slot.
  const int beta_slot = 1, bias_slot = beta_slot + bool{a.beta};
  const int smooth_slot = bias_slot + bool{a.bias};
  thread.Stage(0, Parameter<T>{a.gamma, 1, spec.gamma_offset});
  if (a.beta) thread.Stage(beta_slot, Parameter<T>{a.beta});
  if (kFused && a.bias) thread.Stage(bias_slot, Parameter<T>{a.bias});
  if (kFused && a.quantized) thread.Stage(smooth_slot, Parameter<T>{a.smooth_scale, 1});
  __syncthreads();

  const uint64_t key = kFused && spec.dropout ? DropoutKey(spec.dropout) : 0;
  const float inverse_width = 1.0f / thread.width;
  TeamReducer reducer(p.grid.team);
  thread.ForEachRow([&](uint32_t row, int64_t base, int width, bool has_next) {
    float values[kVectors][N];
    const auto for_each = [&](const auto& visit) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
        if (thread.Column(v) < width) visit(values[v], thread.Column(v));
      }
    };

    Vector<T, N> x[kVectors] = {};
#pragma unroll
    for (int v = 0; v < kVectors; ++v) {
      const int column = thread.Column(v);
      if (column < width) x[v] = Vector<T, N>::Load(a.x.as<const T>() + base + column);
    }
    // The next row is on its way from memory while this one is reduced.
    if (has_next) {
      thread.ForNextRow(base, sizeof(T), [&](int64_t index) {
        Prefetch(a.x.as<const T>() + index);
        if (kFused) Prefetch(a.residual, index);
      });
    }
#pragma unroll
    for (int v = 0; v < kVectors; ++v) x[v].Unpack(values[v]);
    if (kFused && a.total) {
      for_each([&](auto& value, int column) {
        if (a.bias) {
          float bias[N];
          thread.Get(bias_slot, column, bias);
          Add(value, bias);
        }
        if (spec.dropout) Drop(spec.dropout, key, base + column, value);
        FinishTotal<T>(a, base + column, value);
      });
      for_each([&](auto& value, int column) { StoreEither<T>(a.total, base + column, value); });
    }

    Moments moments;
    if (spec.kind == NormKind::kLayer) {
      float sum[1] = {};
      for_each([&](auto& value, int) {
#pragma unroll
        for (int i = 0; i < N; ++i) sum[0] += value[i];
      });
      reducer.Reduce<Sum>(sum);
      moments.mean = sum[0] * inverse_width;
    }
    float sums[2] = {};
    for_each([&](auto& value, int) { moments.Accumulate(value, sums); });
    reducer.Reduce<Sum>(sums);
    moments.Finish(a, sums, inverse_width);
    const bool leads = thread.rank == 0 && width > 0;
    if (leads) moments.Store(a, row);

    for_each([&](auto& value, int column) {
      float gain[N], beta[N] = {};
      thread.Get(0, column, gain);
      if (a.beta) thread.Get(beta_slot, column, beta);
      moments.Normalize(gain, beta, value);
      if (kFused && spec.relu) Activate(Activation::kRelu, value);
      if (!kFused || a.y) Store(a.y.as<T>() + base + column, value);
    });
    if (kFused && a.quantized) {
      float largest[1] = {};
      for_each([&](auto& value, int column) {
        float smooth[N];
        thread.Get(smooth_slot, column, smooth);
        Smooth(smooth, value, largest);
      });
      reducer.Reduce<MaxMagnitude>(largest);
      const Quantizer quantizer(a, largest[0]);
      if (leads) a.scale.as<float>()[row] = quantizer.scale;
      for_each([&](auto& value, int column) { quantizer.Store(base + column, value); });
    }
  });
}

// A thread reads back only what it wrote, and y is written last, so buffers may be shared.
template <class T, int N>
TFBS_DEVICE void NormStreamed(const NormParameters<StreamedGrid>& p) {
  const NormArgs& a = p.args;
  const NormSpec& spec = a.spec;
  const StreamedThread<N> thread(spec, p.grid);
  const float inverse_width = 1.0f / spec.width;
  const Input source = a.total ? Input{a.total.data, a.total.dtype} : a.x;

  Moments moments;
  if (a.total || spec.kind == NormKind::kLayer) {
    const uint64_t key = spec.dropout ? DropoutKey(spec.dropout) : 0;
    float sum[1] = {};
    thread.ForEach([&](int64_t feature, int64_t index) {
      float values[N], bias[N];
      Load(a.x.as<const T>() + index, values);
      if (a.total) {
        Parameter<T>{a.bias}.Get(feature, bias);
        Add(values, bias);
        if (spec.dropout) Drop(spec.dropout, key, index, values);
        FinishTotal<T>(a, index, values);
        StoreEither<T>(a.total, index, values);
      }
#pragma unroll
      for (int i = 0; i < N; ++i) sum[0] += values[i];
    });
    ReduceStrided<Sum>(sum, thread.lanes);
    if (spec.kind == NormKind::kLayer) moments.mean = sum[0] * inverse_width;
  }
  float sums[2] = {};
  thread.ForEach([&](int64_t, int64_t index) {
    float values[N];
    LoadEither<T>(source, index, values);
    moments.Accumulate(values, sums);
  });
  ReduceStrided<Sum>(sums, thread.lanes);
  moments.Finish(a, sums, inverse_width);
  if (thread.leads()) moments.Store(a, thread.row);

  float largest[1] = {};
  const auto finish = [&](int64_t feature, int64_t index, bool store, float (&values)[N]) {
    float gain[N], beta[N], smooth[N];
    LoadEither<T>(source, index, values);
    Parameter<T>{a.gamma, 1, spec.gamma_offset}.Get(feature, gain);
    Parameter<T>{a.beta}.Get(feature, beta);
    moments.Normalize(gain, beta, values);
    if (spec.relu) Activate(Activation::kRelu, values);
    if (store && a.y) Store(a.y.as<T>() + index, values);
    if (!a.quantized) return;
    Parameter<T>{a.smooth_scale, 1}.Get(feature, smooth);
    Smooth(smooth, values, largest);
  };
  thread.ForEach([&](int64_t feature, int64_t index) {
    float values[N];
    finish(feature, index, !a.quantized, values);
  });
  if (!a.quantized) return;
  ReduceStrided<MaxMagnitude>(largest, thread.lanes);
  const Quantizer quantizer(a, largest[0]);
  if (thread.leads()) a.scale.as<float>()[thread.row] = quantizer.scale;
  thread.ForEach([&](int64_t feature, int64_t index) {
    float values[N];
    finish(feature, index, true, values);
    quantizer.Store(index, values);
  });
}

TFBS_NORM_FORWARD_KERNELS(TFBS_DEFINE_KERNEL)

}  // namespace tfbs::cuda
