#pragma once

#include <optional>

#include "formats/hf_config.h"
#include "formats/safetensors.h"
#include "model/weight_source.h"

namespace kiln {

inline constexpr const char* kHfWeightsName = "model.safetensors";
inline constexpr const char* kHfIndexName = "model.safetensors.index.json";

/// The files that say how a multimodal model's images, videos and sounds are prepared.
inline constexpr std::array kProcessorNames{"preprocessor_config.json", "processor_config.json",
                                            "video_preprocessor_config.json"};

[[nodiscard]] bool is_hf_folder(const Path& folder);

/// The names of the files that an index spreads the weights over.
[[nodiscard]] std::vector<std::string> files_in_index(const Path& index);

/// Checks that the folder has each tensor of its config, whole. They are read when they are asked
/// for. A head that is stored and differs from the embedding is used, whatever the config says.
/// The config that comes with the weights names the dtype that the matrices are really stored in.
[[nodiscard]] WeightSource open_hf_model(const Path& folder, Context context = Context::kExtended);

/// The parameters in the names and shapes that Transformers' modules give them. `prefix` takes the
/// place of the model's own.
[[nodiscard]] std::vector<LazyTensor> hf_tensors(const WeightSource& weights,
                                                 const std::string& prefix);

/// What config.json calls bos_token_id and eos_token_id.
struct BoundaryTokens {
  std::optional<int32_t> bos{}, eos{};
};

/// Writes config.json, model.safetensors and the model's other parts. With no `tokens`, the config
/// keeps those that it has. With no `dtype`, the folder is a checkpoint, as `hf_config_json`
/// describes.
void write_hf_model(const WeightSource& weights, const std::optional<BoundaryTokens>& tokens,
                    const Path& folder, std::optional<HfDtype> dtype = {});

}  // namespace kiln
