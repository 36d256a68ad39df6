#pragma once

#include "formats/hf_dtype.h"
#include "model/config.h"
#include "system/file.h"
#include "system/json.h"

namespace kiln {

inline constexpr const char* kHfConfigName = "config.json";

/// A config.json.
struct HfConfig {
  Config config;
  std::string text;
};

/// How long the context of a model with YaRN is.
enum class Context : uint8_t {
  kExtended,   ///< At least the original context times YaRN's factor, as in vLLM.
  kAsWritten,  ///< max_position_embeddings. A resumed run must find the shape that it saved.
};

/// Reads the file as Transformers does, with its defaults and aliases. A field that asks for
/// arithmetic that kiln does not do is refused by name.
[[nodiscard]] HfConfig read_hf_config(const Path& file, Context context = Context::kExtended);

/// The config of a multimodal model's text model by itself. Any other config stays as it is.
[[nodiscard]] HfConfig text_model_of(HfConfig file);

/// Returns the text of a config.json with this dtype.
[[nodiscard]] std::string with_config_dtype(const std::string& text, HfDtype dtype);
/// Returns the dtype that the model with this config.json is used in: its own or, for a checkpoint,
/// that of the model that the run started from.
[[nodiscard]] HfDtype export_dtype(const std::string& text);

/// The config.json of a model that is saved in `dtype`. With none it is a checkpoint, which is in
/// fp32 and notes the dtype for export. Fields of `before`, the file that the model came with, stay
/// as they are unless kiln has a say in them.
[[nodiscard]] Json hf_config_json(const Config& config, const std::string& before,
                                  std::optional<HfDtype> dtype = {});

}  // namespace kiln
