#include "formats/hf_config.h"

#include <algorithm>

#include "model/families/config_json.h"

namespace kiln {
namespace {

constexpr const char* kExportDtypeField = "kiln_export_dtype";

/// Model cards tell users to add YaRN to the config, and to leave max_position_embeddings as it is.
void extend_context(Config& config) {
  constexpr double kLongest = 1 << 24;
  if (config.rope.scaling != RopeScaling::kYarn) return;
  const double extended = static_cast<double>(config.rope.original_context) * config.rope.factor;
  config.context = std::max(config.context, static_cast<int64_t>(std::min(extended, kLongest)));
}

std::string_view name_of(HfDtype dtype) {
  return kTorchDtypeNames.at(static_cast<std::size_t>(dtype));
}

/// Transformers 5 reads the first of these fields, and earlier versions the second.
Json dtype_json(HfDtype dtype) {
  return {{"dtype", name_of(dtype)}, {"torch_dtype", name_of(dtype)}};
}

}  // namespace

HfConfig read_hf_config(const Path& file, Context context) {
  const MappedFile mapped(file);
  const std::string source = mapped.name();
  return read_json_object(mapped.text(), source, [&](const ParsedJson& json) {
    Config config = config_from_json({json, source});
    config.validate(source);
    if (context == Context::kExtended) extend_context(config);
    return HfConfig{config, json.dump()};
  });
}

HfConfig text_model_of(HfConfig file) {
  if (!std::exchange(file.config.multimodal, false)) return file;
  file.text = ParsedJson::parse(file.text).value(kTextConfig, ParsedJson::object()).dump();
  return file;
}

std::string with_config_dtype(const std::string& text, HfDtype dtype) {
  ParsedJson json = ParsedJson::parse(text);
  json.update(ParsedJson(dtype_json(dtype)));
  return json.dump();
}

HfDtype export_dtype(const std::string& text) {
  const ParsedJson json = text.empty() ? ParsedJson::object() : ParsedJson::parse(text);
  for (const char* field : {"dtype", "torch_dtype", kExportDtypeField}) {
    for (const HfDtype narrow : {HfDtype::kF16, HfDtype::kBf16}) {
      if (json.value(field, ParsedJson()) == std::string(name_of(narrow))) return narrow;
    }
  }
  return HfDtype::kF32;
}

Json hf_config_json(const Config& config, const std::string& before, std::optional<HfDtype> dtype) {
  Json json = before.empty() ? Json::object() : Json::parse(before);
  write_config_json(config, json);
  json.update(dtype_json(dtype.value_or(HfDtype::kF32)));
  // Transformers may load a part of a model in the dtype that the part's own config names.
  for (Json& part : json) {
    if (config.multimodal && part.is_object() &&
        (part.contains("dtype") || part.contains("torch_dtype")))
      part.update(dtype_json(dtype.value_or(HfDtype::kF32)));
  }
  json.erase(kExportDtypeField);
  if (const HfDtype exported = export_dtype(before); !dtype && exported != HfDtype::kF32)
    json[kExportDtypeField] = name_of(exported);
  return json;
}

}  // namespace kiln
