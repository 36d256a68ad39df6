#include "formats/model_source.h"

#include "core/check.h"
#include "core/host_tensor.h"
#include "formats/checkpoint.h"
#include "formats/hf_model.h"
#include "formats/hf_names.h"
#include "formats/llmc_model.h"

namespace kiln {

ModelSource::ModelSource(std::string spec) : spec_(std::move(spec)) {
  std::error_code ignored;
  if (std::filesystem::is_directory(spec_, ignored)) {
    open_folder();
  } else if (std::filesystem::exists(spec_, ignored)) {
    open_file();
  } else if (const std::optional<Config> config = parse_config(spec_, kGpt2Vocab)) {
    config_ = *config;
  } else if (const std::optional<HubRepo> hub = HubRepo::named(spec_)) {
    hub_ = hub;
    path_ = hub->get(kHfConfigName).parent_path();
    config_ = read_hf_config(path_ / kHfConfigName).config;
  } else {
    reject(
        "--model {}: no such file or folder, and not a preset ({}), a hub id such as "
        "openai-community/gpt2, or a shape such as "
        "layers=2,heads=2,channels=64,context=64",
        spec_, preset_names());
  }
}

void ModelSource::open_folder() {
  if (is_hf_folder(spec_)) {
    path_ = spec_;
    if (const auto damage = damage_in(path_, Need::kModel)) {
      reject("--model {} is damaged: {}. If you changed it on purpose, delete its checksums.txt",
             spec_, *damage);
    }
  } else {
    const std::optional<Path> newest = newest_whole_checkpoint(spec_, Need::kModel);
    if (!newest) reject("--model {}: the folder has no config.json and no checkpoint", spec_);
    path_ = *newest;
  }
  stored_ = open_hf_model(path_);
  config_ = stored_.config;
}

void ModelSource::open_file() {
  if (Path(spec_).extension() == ".json") {
    const HfConfig file = read_hf_config(spec_);
    stored_ = {file.config, {}, file.text};
  } else {
    path_ = spec_;
    stored_ = open_llmc_model(MappedFile(path_));
  }
  config_ = stored_.config;
}

void ModelSource::set_default_vocab(int64_t vocab) {
  if (is_fresh() && stored_.hf_config.empty())
    config_ = parse_config(spec_, vocab).value_or(config_);
}

void ModelSource::grow_vocab(int64_t vocab) { config_.vocab = std::max(config_.vocab, vocab); }

WeightSource ModelSource::downloaded(const HubRepo& hub) const {
  const std::optional<Path> found = hub.find_any({kHfWeightsName, kHfIndexName});
  if (!found)
    reject("--model {}: found neither {} nor {} for it; kiln reads only safetensors", spec_,
           kHfWeightsName, kHfIndexName);
  if (found->filename() == kHfIndexName) {
    for (const std::string& name : files_in_index(*found)) std::ignore = hub.get(name);
  }
  return open_hf_model(path_);
}

void ModelSource::fetch() {
  if (!hub_ || stored_.read) return;
  stored_ = downloaded(*hub_);
  config_.tied = stored_.config.tied;
}

WeightSource ModelSource::weights(uint64_t seed) const {
  if (is_fresh()) return {config_, fresh_weights(config_, seed).read, stored_.hf_config};
  const WeightSource stored = hub_ && !stored_.read ? downloaded(*hub_) : stored_;
  return with_vocab(checked_finite(stored, path_), config_.vocab);
}

std::optional<Tokenizer> ModelSource::tokenizer() const {
  if (hub_) return hub_->tokenizer();
  return std::filesystem::is_directory(path_) ? Tokenizer::saved_in(path_) : std::nullopt;
}

WeightSource checked_finite(WeightSource weights, const std::string& source) {
  weights.read = [read = weights.read, arch = weights.config.arch,
                  source](const Parameter& parameter) {
    Tensor tensor = read(parameter);
    if (!is_all_finite(tensor))
      reject("{} is damaged: {} has values that are not finite", source,
             hf_name(parameter, arch).name);
    return tensor;
  };
  return weights;
}

}  // namespace kiln
