#pragma once

#include <span>

#include "core/fp8.h"

namespace kiln {

/// Every allocation starts on such a boundary, which suits 128-bit loads, cuBLASLt and TMA.
inline constexpr int64_t kAlignment = 256;

/// Zeroed host memory.
[[nodiscard]] Tensor host_tensor(const Shape& shape, DType dtype = DType::kF32);

/// Copies between host tensors of one size, converting between fp32 and a narrower format (to
/// nearest).
void convert_on_host(const Tensor& from, const Tensor& to);

/// A host tensor in `dtype`: `tensor` itself if it is already, or else a converted copy.
[[nodiscard]] Tensor with_dtype(const Tensor& tensor, DType dtype);

/// For a host tensor in fp32 or bf16.
[[nodiscard]] bool is_all_finite(const Tensor& tensor);

/// What the kernel says can be had without swapping, within this process's control group.
[[nodiscard]] int64_t free_host_memory();

/// A copy of a host tensor in fp32, with `offset` added to each element.
[[nodiscard]] Tensor plus(const Tensor& tensor, float offset);

/// The transpose of an fp32 host matrix.
[[nodiscard]] Tensor transposed(const Tensor& matrix);

template <class T>
[[nodiscard]] std::span<T> elements(const Tensor& tensor) {
  return {tensor.as<T>(), static_cast<std::size_t>(tensor.size())};
}

[[nodiscard]] inline bool is_real(DType dtype) {
  return dtype == DType::kF32 || dtype == DType::kBF16 || is_fp8(dtype);
}

}  // namespace kiln
