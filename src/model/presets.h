#pragma once

// The models that have a short name. The d presets are llm.c's sizes of GPT-2. The k presets are
// Qwen3s whose one number is their depth, and `train/preset_defaults.h` says how they train.

#include "model/config.h"

namespace kiln {

inline constexpr int64_t kPresetContext = 1024;

[[nodiscard]] std::optional<Config> gpt2_preset(std::string_view name);
/// For messages.
[[nodiscard]] std::string gpt2_preset_names();

/// There is a k preset for each even depth between these.
inline constexpr int64_t kLeastDepth = 2;
inline constexpr int64_t kMostDepth = 64;

/// Presets from this depth on were tuned on a GPU, and have other heads and defaults. The smaller
/// ones were tuned on a CPU, in far smaller steps.
inline constexpr int64_t kLeastGpuDepth = 6;

/// Returns 12 for "k12", and nothing for text that names no k preset.
[[nodiscard]] std::optional<int64_t> k_preset_depth(std::string_view name);
[[nodiscard]] std::string k_preset_name(int64_t depth);
/// Each layer adds 64 channels. If the heads are even in number, each two share their keys and
/// values.
[[nodiscard]] Config k_preset(int64_t depth, int64_t vocab);

}  // namespace kiln
