#pragma once

#include <optional>

#include "formats/safetensors.h"
#include "model/weights.h"

namespace kiln {

inline constexpr const char* kHfConfigName = "config.json";
inline constexpr const char* kHfWeightsName = "model.safetensors";
inline constexpr const char* kHfIndexName = "model.safetensors.index.json";

[[nodiscard]] bool is_hf_folder(const Path& folder);

/// Reads config.json. A field that asks for arithmetic that kiln does not do is refused by name.
[[nodiscard]] Config read_hf_config(const Path& folder);
/// The names of the files that an index spreads the weights over.
[[nodiscard]] std::vector<std::string> files_in_index(const Path& index);
/// Checks that the folder has each tensor of its config, whole, and reads none.
void check_hf_model(const Path& folder);
[[nodiscard]] Weights read_hf_model(const Path& folder);

/// The parameters of host weights under Hugging Face's names and in its layout, after `prefix`.
[[nodiscard]] std::vector<LazyTensor> hf_tensors(const Weights& weights, const std::string& prefix);

/// Writes config.json and model.safetensors, in fp32.
void write_hf_model(const Weights& weights, std::optional<int32_t> end_of_text, const Path& folder);

}  // namespace kiln
