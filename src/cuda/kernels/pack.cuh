#pragma once

#include "cuda/runtime/launch.cuh"

namespace kiln::cuda {

/// Elements in 128 bits.
template <class T>
inline constexpr int kPackWidth = 16 / sizeof(T);

template <int W>
struct Floats {
  float at[W];
  __device__ float& operator[](int i) { return at[i]; }
  __device__ float operator[](int i) const { return at[i]; }
  __device__ void operator+=(const Floats& other) {
#pragma unroll
    for (int i = 0; i < W; ++i) at[i] += other[i];
  }
};

/// Two floats as bf16, rounded to nearest, with `low` in the low half.
__device__ inline uint32_t to_bf16_pair(float low, float high) {
  return same_bits<uint32_t>(__floats2bfloat162_rn(low, high));
}
__device__ inline float low_of(uint32_t pair) { return __uint_as_float(pair << 16U); }
__device__ inline float high_of(uint32_t pair) { return __uint_as_float(pair & 0xffff0000U); }

/// The hardware's 2ˣ, within 2 ulp.
__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline void bring_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

/// W elements that move in one access. bf16 stays in pairs, so that it takes half the registers.
template <class T, int W>
struct alignas(sizeof(T) * W > 16 ? 16 : sizeof(T) * W) Pack {
  static constexpr bool kPaired = sizeof(T) == 2 && W > 1;
  std::conditional_t<kPaired, uint32_t, T> words[kPaired ? W / 2 : W];

  __device__ static Pack load(const T* from) { return *reinterpret_cast<const Pack*>(from); }
  __device__ void store(T* to) const { *reinterpret_cast<Pack*>(to) = *this; }

  __device__ static Pack of(const Floats<W>& values) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < W; i += kPaired ? 2 : 1) {
      if constexpr (kPaired) {
        pack.words[i / 2] = to_bf16_pair(values[i], values[i + 1]);
      } else {
        pack.words[i] = static_cast<T>(values[i]);
      }
    }
    return pack;
  }

  __device__ float operator[](int i) const {
    if constexpr (kPaired) {
      return i % 2 == 0 ? low_of(words[i / 2]) : high_of(words[i / 2]);
    } else {
      return static_cast<float>(words[i]);
    }
  }

  [[nodiscard]] __device__ Floats<W> floats() const {
    Floats<W> values;
#pragma unroll
    for (int i = 0; i < W; ++i) values[i] = (*this)[i];
    return values;
  }
};

using Bf16Pack = Pack<bf16, kPackWidth<bf16>>;

template <class T, int W>
__device__ Pack<T, W> rounded_sum(const Pack<T, W>& a, const Pack<T, W>& b) {
  Floats<W> sum = a.floats();
  sum += b.floats();
  return Pack<T, W>::of(sum);
}

/// Whether all start on a 128-bit boundary. Empty tensors do.
template <class... Tensors>
bool all_aligned(const Tensors&... tensors) {
  return ((same_bits<uintptr_t>(tensors.data()) % 16 == 0) && ...);
}

/// Whether each row of `first` is a whole number of aligned packs, and the rest are aligned too.
template <class... Tensors>
bool rows_are_packed(const Tensor& first, const Tensors&... rest) {
  return first.cols() * size_of(first.dtype()) % 16 == 0 && all_aligned(first, rest...);
}

template <int N>
using Constant = std::integral_constant<int, N>;

/// Calls `body(T{}, Constant<W>{})`, with a whole pack's width if `packed` and otherwise 1.
template <class Body>
void dispatch_width(DType dtype, bool packed, const Body& body) {
  dispatch(dtype, [&](auto value) {
    if (packed) {
      body(value, Constant<kPackWidth<decltype(value)>>{});
    } else {
      body(value, Constant<1>{});
    }
  });
}

/// Where a parameter's gradient goes, in either dtype. Null if it is not wanted.
struct GradRef {
  void* data = nullptr;
  bool is_bf16 = false;
  bool accumulate = false;

  static GradRef of(const Tensor& tensor, bool accumulate) {
    return {tensor.data(), tensor.dtype() == DType::kBF16, accumulate};
  }

  [[nodiscard]] __device__ const void* address(int64_t index) const {
    return static_cast<const char*>(data) + index * (is_bf16 ? 2 : 4);
  }

  template <int W>
  __device__ void put(int64_t index, const Floats<W>& values) const {
    if (is_bf16) {
      put_as(static_cast<bf16*>(data) + index, values);
    } else {
      put_as(static_cast<float*>(data) + index, values);
    }
  }
  __device__ void put(int64_t index, float value) const { put(index, Floats<1>{{value}}); }

 private:
  template <class T, int W>
  __device__ void put_as(T* to, Floats<W> values) const {
    if (accumulate) values += Pack<T, W>::load(to).floats();
    Pack<T, W>::of(values).store(to);
  }
};

}  // namespace kiln::cuda
