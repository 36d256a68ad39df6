#pragma once

// The number formats of GGUF's tensors.

#include <array>
#include <string>

#include "kiln/tensor.h"

namespace kiln::gguf {

/// Q8_0 stores each 32 values of a row as an fp16 scale and 32 signed bytes.
enum class Dtype : uint8_t { kF32, kF16, kBf16, kQ8 };
inline constexpr std::array<std::string_view, 4> kDtypeNames{"f32", "f16", "bf16", "q8_0"};
inline constexpr int64_t kQ8Block = 32;

/// ggml's number for the type of a tensor, and for that of a whole file.
inline constexpr std::array<uint32_t, 4> kTensorTypes{0, 1, 30, 8};
inline constexpr std::array<uint32_t, 4> kFileTypes{0, 1, 32, 7};

[[nodiscard]] int64_t stored_bytes(int64_t count, Dtype dtype);
/// Rejects a value that is too large for the type, on behalf of the tensor `name`.
[[nodiscard]] std::string encode(const Tensor& fp32, Dtype dtype, const std::string& name);
/// Returns an fp32 host tensor.
[[nodiscard]] Tensor decode(const char* bytes, const Shape& shape, Dtype dtype);

}  // namespace kiln::gguf
