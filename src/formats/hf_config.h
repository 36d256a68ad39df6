#pragma once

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

/// Reads the file as Transformers does, with its defaults and aliases. A field that asks for
/// arithmetic that kiln does not do is refused by name.
[[nodiscard]] HfConfig read_hf_config(const Path& file);

/// The config.json of a model that is saved in fp32. Fields of `before`, the file that the model
/// came with, stay as they are unless kiln has a say in them.
[[nodiscard]] Json hf_config_json(const Config& config, const std::string& before);

}  // namespace kiln
