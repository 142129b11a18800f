// N adjacent elements, moved with the widest accesses that fit, and converted to and from float.
#ifndef TFBS_CUDA_KERNELS_VECTOR_CUH_
#define TFBS_CUDA_KERNELS_VECTOR_CUH_

#include "cuda/kernels/ptx.cuh"

namespace tfbs::cuda {

inline constexpr unsigned kAllLanes = 0xFFFFFFFF;

// The number of elements in 16 bytes.
template <class T>
inline constexpr int kWide = 16 / sizeof(T);

template <class T, int N>
struct Vector {
  static constexpr int kBytes = N * sizeof(T);
  static constexpr int kWords = (kBytes + 3) / 4;

  uint32_t words[kWords];

  TFBS_DEVICE static Vector Load(const void* address) {
    Vector v;
    if constexpr (kBytes >= 16) {
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        const uint4 q = static_cast<const uint4*>(address)[i / 4];
        v.words[i] = q.x, v.words[i + 1] = q.y, v.words[i + 2] = q.z, v.words[i + 3] = q.w;
      }
    } else if constexpr (kBytes == 8) {
      const uint2 q = *static_cast<const uint2*>(address);
      v.words[0] = q.x, v.words[1] = q.y;
    } else if constexpr (kBytes == 4) {
      v.words[0] = *static_cast<const uint32_t*>(address);
    } else {
      v.words[0] = *static_cast<const uint16_t*>(address);
    }
    return v;
  }

  // To global memory.
  TFBS_DEVICE void Store(void* address) const {
    if constexpr (kBytes >= 16) {
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        StoreGlobal(static_cast<uint4*>(address) + i / 4,
                    {words[i], words[i + 1], words[i + 2], words[i + 3]});
      }
    } else if constexpr (kBytes == 8) {
      StoreGlobal(static_cast<uint2*>(address), {words[0], words[1]});
    } else if constexpr (kBytes == 4) {
      *static_cast<uint32_t*>(address) = words[0];
    } else if constexpr (kBytes == 2) {
      *static_cast<uint16_t*>(address) = words[0];
    } else {
      *static_cast<uint8_t*>(address) = words[0];
    }
  }

  TFBS_DEVICE void StoreShared(void* address) const {
    static_assert(kBytes == 4 || kBytes == 8 || kBytes == 16);
    if constexpr (kBytes == 16) {
      *static_cast<uint4*>(address) = {words[0], words[1], words[2], words[3]};
    } else if constexpr (kBytes == 8) {
      *static_cast<uint2*>(address) = {words[0], words[1]};
    } else {
      *static_cast<uint32_t*>(address) = words[0];
    }
  }

  TFBS_DEVICE static Vector Round(const float (&values)[N]) {
    Vector v;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (sizeof(T) == 4) {
        v.words[i] = __float_as_uint(values[i]);
      } else {
        v.words[i] = PackPair(T{}, values[2 * i], values[(2 * i + 1) % N]);
      }
    }
    return v;
  }

  TFBS_DEVICE float operator[](int i) const { return Get(T{}, i); }

  TFBS_DEVICE void Unpack(float (&values)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = (*this)[i];
  }

 private:
  TFBS_DEVICE float Get(float, int i) const { return __uint_as_float(words[i]); }
  TFBS_DEVICE float Get(Half, int i) const { return HalfToFloat(words[i / 2] >> (i % 2 * 16)); }
  TFBS_DEVICE float Get(BFloat16, int i) const {
    return __uint_as_float(i % 2 ? words[i / 2] & 0xFFFF0000 : words[i / 2] << 16);
  }
};

// Copies as many words as the shorter vector has.
template <class From, class To>
TFBS_DEVICE void CopyWords(const From& from, To& to) {
#pragma unroll
  for (int i = 0; i < From::kWords && i < To::kWords; ++i) to.words[i] = from.words[i];
}

template <class T, int N>
TFBS_DEVICE void Load(const T* address, float (&values)[N]) {
  Vector<T, N>::Load(address).Unpack(values);
}

template <class T, int N>
TFBS_DEVICE void Store(T* address, const float (&values)[N]) {
  Vector<T, N>::Round(values).Store(address);
}

// For arrays that are either float32 or of the data's type T.
template <class T, int N, class Void>
TFBS_DEVICE void LoadEither(const Array<Void>& array, int64_t index, float (&values)[N]) {
  if (sizeof(T) == 4 || array.dtype == DType::kFloat32) {
    Load(array.template as<const float>() + index, values);
  } else {
    Load(array.template as<const T>() + index, values);
  }
}

template <class T, int N>
TFBS_DEVICE void StoreEither(const Output& array, int64_t index, const float (&values)[N]) {
  if (sizeof(T) == 4 || array.dtype == DType::kFloat32) {
    Store(array.as<float>() + index, values);
  } else {
    Store(array.as<T>() + index, values);
  }
}

template <class T>
TFBS_DEVICE float LoadOne(const Input& array, int64_t index) {
  float value[1];
  LoadEither<T>(array, index, value);
  return value[0];
}

template <class T>
TFBS_DEVICE void StoreOne(const Output& array, int64_t index, float value) {
  const float values[1] = {value};
  StoreEither<T>(array, index, values);
}

TFBS_DEVICE void Prefetch(const Input& array, int64_t index) {
  if (array) Prefetch(array.as<const char>() + index * (array.dtype == DType::kFloat32 ? 4 : 2));
}

}  // namespace tfbs::cuda

#endif  // TFBS_CUDA_KERNELS_VECTOR_CUH_
