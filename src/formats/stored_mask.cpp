#include "formats/stored_mask.h"

#include "formats/hf_config.h"
#include "formats/run_files.h"

namespace kiln {
namespace {

constexpr const char* kMaskField = "kiln_document_mask";

/// Null if the file or the value is missing. A model opens even if its training state is damaged.
ParsedJson value_in_file(const Path& file, const std::string& pointer) {
  if (!status_of(file)) return {};
  const ParsedJson json = ParsedJson::parse(MappedFile(file).text(), nullptr, false);
  const ParsedJson::json_pointer place(pointer);
  return json.contains(place) ? json[place] : ParsedJson();
}

}  // namespace

bool has_document_mask(const WeightSource& weights) {
  return !weights.hf_config.empty() &&
         ParsedJson::parse(weights.hf_config).value(kMaskField, ParsedJson()) == true;
}

WeightSource with_document_mask(WeightSource weights, bool is_on) {
  if (is_on == has_document_mask(weights)) return weights;
  Json json = weights.hf_config.empty() ? hf_config_json(weights.config, "")
                                        : Json::parse(weights.hf_config);
  json[kMaskField] = is_on;
  weights.hf_config = to_line(json);
  return weights;
}

WeightSource with_mask_of_run(WeightSource weights, const Path& folder) {
  if (folder.empty()) return weights;
  const ParsedJson flag =
      status_of(folder / "best.json")
          ? value_in_file(folder / ".." / kRunName, "/flags/--document-mask/0")
          : value_in_file(folder / "training_state.json", "/notes/flags/--document-mask/0");
  if (flag != "on" && flag != "off") return weights;
  return with_document_mask(std::move(weights), flag == "on");
}

}  // namespace kiln
