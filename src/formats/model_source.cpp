#include "formats/model_source.h"

#include <utility>

#include "core/check.h"
#include "core/host_tensor.h"
#include "formats/best_model.h"
#include "formats/hf_model.h"
#include "formats/hf_names.h"
#include "formats/llmc_model.h"
#include "model/presets.h"
#include "system/log.h"

namespace kiln {
namespace {

/// RUN/best stands for the run's best model, unless something has that name.
std::string with_best_resolved(const std::string& spec) {
  const Path path = Path(spec).has_filename() ? Path(spec) : Path(spec).parent_path();
  std::error_code ignored;
  if (path.filename() != "best" || std::filesystem::exists(path, ignored) ||
      !std::filesystem::is_directory(path.parent_path(), ignored))
    return spec;
  const std::optional<BestModel> best = find_best_model(path.parent_path());
  if (!best) reject("--model {}: that folder has no model that was validated", spec);
  return best->folder;
}

void mention_best(const Path& run, const Path& newest) {
  const std::optional<BestModel> best = stored_best_model(run);
  if (!best || checkpoint_path(run, best->step) == newest) return;
  notice_once(
      fmt::format("this takes {}, the run's last checkpoint; its best validation loss was "
                  "at step {}, and {} gives that model",
                  newest.filename().string(), best->step, (run / "best").string()));
}

}  // namespace

ModelSource::ModelSource(const std::string& spec) {
  open(spec);
  if (!is_adapter()) return;
  const Path folder = std::exchange(path_, {});
  const std::string base = read_peft_config(folder / kAdapterConfigName).base;
  try {
    open(base);
    if (is_adapter()) reject("{} is an adapter itself; merge it with kiln convert", base);
  } catch (const InputError& error) {
    reject("the base that {} names cannot be opened: {}", (folder / kAdapterConfigName).string(),
           error.what());
  }
  attach_adapter(folder);
}

ModelSource ModelSource::of_k_preset(int64_t depth, int64_t vocab) {
  ModelSource source;
  source.spec_ = k_preset_name(depth);
  source.config_ = k_preset(depth, vocab);
  return source;
}

// A folder may hold a whole model too. Transformers then also takes the adapter.
bool ModelSource::is_adapter() const { return !hub_ && !path_.empty() && is_adapter_folder(path_); }

void ModelSource::open(const std::string& spec) {
  spec_ = with_best_resolved(spec);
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
        "--model {}: no such file or folder, and not a preset ({}, or k{} to k{} in steps of 2), a "
        "hub id such as openai-community/gpt2, or a shape such as "
        "layers=2,heads=2,channels=64,context=64",
        spec_, gpt2_preset_names(), kLeastDepth, kMostDepth);
  }
}

void ModelSource::open_folder() {
  if (is_hf_folder(spec_) || is_adapter_folder(spec_)) {
    path_ = spec_;
    if (const auto damage = damage_in(path_, Need::kModel)) {
      reject("--model {} is damaged: {}. If you changed it on purpose, delete its checksums.txt",
             spec_, *damage);
    }
  } else {
    const std::optional<Path> newest = newest_whole_checkpoint(spec_, Need::kModel);
    if (!newest) reject("--model {}: the folder has no config.json and no checkpoint", spec_);
    path_ = *newest;
    mention_best(spec_, path_);
  }
  if (is_adapter()) return;
  stored_ = open_hf_model(path_);
  config_ = stored_.config;
}

void ModelSource::attach_adapter(const Path& folder) {
  fetch();
  if (!adapter_) base_config_ = config_.without_lora();
  base_ = AdapterBase::read(folder, spec_);
  if (path_.empty()) {
    const std::optional<Config> drawn = parse_config(base_.shape, kGpt2Vocab);
    if (!drawn) reject("{}: its base, {}, has no weights", folder.string(), spec_);
    base_config_.vocab = drawn->vocab;  // A shape may leave that to the tokenizer.
  }
  if (!base_.shape.empty() && base_.shape != to_string(base_config_))
    base_.reject_change(fmt::format("it was {}, and is {}", base_.shape, to_string(base_config_)));
  adapter_ = std::make_shared<StoredAdapter>(folder, base_config_);
  config_ = adapter_->config().without_lora();
}

void ModelSource::train_adapter(const LoraConfig& lora) {
  config_.lora = lora;
  if (!adapter_) return;
  const LoraConfig& own = adapter_->config().lora;
  if (lora.rank != own.rank || lora.scale() != own.scale() || lora.targets != own.targets ||
      !adapter_->covers_all_blocks()) {
    reject(
        "{} has rank {} and alpha {}{}, and can go on training only with those, on the same "
        "matrices of every block. For a new adapter, merge it first with kiln convert",
        adapter_->folder().string(), own.rank, own.alpha,
        own.rank_stabilized ? " with rsLoRA" : "");
  }
}

AdapterBase ModelSource::adapter_base(uint64_t seed) const {
  AdapterBase base = base_;
  base.shape = to_string(base_weights(seed).config);
  if (!adapter_) base.seed = seed;
  base.name = path_.empty()
                  ? base.shape
                  : std::filesystem::weakly_canonical(std::filesystem::absolute(path_)).string();
  if (hub_) base.name = spec_;
  return base;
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

bool ModelSource::is_k_preset() const { return is_fresh() && k_preset_depth(spec_); }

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

WeightSource ModelSource::base_weights(uint64_t seed) const {
  if (!path_.empty())
    return checked_finite(hub_ && !stored_.read ? downloaded(*hub_) : stored_, path_);
  const Config config = adapter_ ? base_config_ : config_.without_lora();
  return {config, fresh_weights(config, adapter_ ? base_.seed : seed).read, stored_.hf_config};
}

WeightSource ModelSource::unmerged_weights(uint64_t seed) const {
  if (!adapter_ && !config_.lora) return with_vocab(base_weights(seed), config_.vocab);
  AdapterBase watcher = base_;
  watcher.name = spec_;
  const int64_t vocab = adapter_ ? adapter_->config().vocab : config_.vocab;
  const WeightSource base = with_vocab(watcher.watching(base_weights(seed)), vocab);
  WeightSource adapted = base;
  adapted.config = config_;
  adapted.config.vocab = vocab;
  if (!config_.lora) adapted.config.lora = attached_lora();
  adapted.read = [base, seed, adapter = adapter_,
                  wte =
                      ParameterTable(base.config).parameters.front()](const Parameter& parameter) {
    if (adapter && adapter->has(parameter)) return adapter->read(parameter);
    if (parameter.is_adapter()) return fresh_adapter(parameter, seed);
    const Tensor own =
        base.read(parameter.role == Role::kHead && base.config.tied ? wte : parameter);
    return adapter ? adapter->applied_to(parameter, own) : own;
  };
  if (adapter_) adapted = with_vocab(checked_finite(adapted, adapter_->folder()), config_.vocab);
  // Training may take more token rows than the adapter has, and the tables hold all of them.
  return config_.lora ? with_token_rows_from_tables(adapted) : adapted;
}

WeightSource ModelSource::weights(uint64_t seed) const {
  return adapter_ && !config_.lora ? merged(unmerged_weights(seed)) : unmerged_weights(seed);
}

std::optional<Tokenizer> ModelSource::tokenizer() const {
  if (std::optional<Tokenizer> own =
          adapter_ ? Tokenizer::saved_in(adapter_->folder()) : std::nullopt)
    return own;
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
