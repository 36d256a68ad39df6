#pragma once

// The number formats of GGUF's tensors.

#include <array>
#include <string>

#include "kiln/tensor.h"

namespace kiln::gguf {

/// blocks.h describes the quantised ones. As the type of a whole file, `kQ4K` is llama.cpp's
/// Q4_K_M, a mixture with the types that follow it.
enum class Dtype : uint8_t { kF32, kF16, kBf16, kQ8, kQ4K, kQ5, kQ6K };
/// Of the types that a whole file can have.
inline constexpr std::array<std::string_view, 5> kDtypeNames{"f32", "f16", "bf16", "q8_0",
                                                             "q4_k_m"};

/// ggml's number for the type of a tensor, and for that of a whole file.
inline constexpr std::array<uint32_t, 7> kTensorTypes{0, 1, 30, 8, 12, 6, 14};
inline constexpr std::array<uint32_t, 5> kFileTypes{0, 1, 32, 7, 15};

/// A row's length must be a multiple of this.
[[nodiscard]] int64_t block_size(Dtype dtype);
[[nodiscard]] int64_t stored_bytes(int64_t count, Dtype dtype);
/// Rejects a value that is too large for the type, on behalf of the tensor `name`.
[[nodiscard]] std::string encode(const Tensor& fp32, Dtype dtype, const std::string& name);
/// Returns an fp32 host tensor.
[[nodiscard]] Tensor decode(const char* bytes, const Shape& shape, Dtype dtype);

}  // namespace kiln::gguf
