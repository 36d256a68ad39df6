#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace kiln {

/// The types that a Hugging Face folder stores its weights in.
enum class HfDtype : uint8_t { kF32, kF16, kBf16 };

/// Their names in config.json, and in a safetensors header.
inline constexpr std::array<std::string_view, 3> kTorchDtypeNames{"float32", "float16", "bfloat16"};
inline constexpr std::array<std::string_view, 3> kSafetensorsDtypeNames{"F32", "F16", "BF16"};

}  // namespace kiln
