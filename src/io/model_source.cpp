#include "io/model_source.h"

#include "core/check.h"
#include "io/checkpoint.h"
#include "io/hf_model.h"
#include "io/llmc_model.h"

namespace kiln {

ModelSource::ModelSource(const std::string& spec, int64_t default_vocab) {
  std::error_code ignored;
  if (std::filesystem::is_directory(spec, ignored)) {
    const std::optional<Path> folder = is_hf_folder(spec) ? spec : latest_checkpoint(spec);
    if (!folder) reject("--model {}: the folder has no config.json and no checkpoint", spec);
    path_ = *folder;
    config_ = read_hf_config(path_);
  } else if (std::filesystem::exists(spec, ignored)) {
    path_ = spec;
    config_ = read_llmc_config(MappedFile(path_));
  } else if (const std::optional<Config> config = parse_config(spec, default_vocab)) {
    config_ = *config;
  } else {
    reject(
        "--model {}: no such file or folder, and not a preset ({}) or a shape such as "
        "layers=2,heads=2,channels=64,context=64",
        spec, preset_names());
  }
}

Weights ModelSource::weights(uint64_t seed) const {
  if (is_fresh()) return fresh_weights(config_, seed);
  return std::filesystem::is_directory(path_) ? read_hf_model(path_)
                                              : read_llmc_model(MappedFile(path_));
}

std::optional<Tokenizer> ModelSource::tokenizer() const {
  return std::filesystem::is_directory(path_) ? Tokenizer::saved_in(path_) : std::nullopt;
}

}  // namespace kiln
