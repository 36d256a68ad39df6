#include "formats/stored_mask.h"

#include "formats/hf_config.h"
#include "formats/run_files.h"

namespace kiln {
namespace {

constexpr const char* kMaskField = "kiln_document_mask";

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
  const std::string flag = flag_of_run(folder, "--document-mask");
  if (flag != "on" && flag != "off") return weights;
  return with_document_mask(std::move(weights), flag == "on");
}

}  // namespace kiln
