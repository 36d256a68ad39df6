#include "formats/model_source.h"

#include <utility>

#include "core/check.h"
#include "core/host_tensor.h"
#include "core/parse.h"
#include "formats/best_model.h"
#include "formats/gguf/file.h"
#include "formats/hf_model.h"
#include "formats/hf_names.h"
#include "formats/llmc_model.h"
#include "formats/model_folder.h"
#include "formats/stored_mask.h"
#include "model/presets.h"
#include "tokenizer/hf_folder.h"

namespace kiln {
namespace {

namespace fs = std::filesystem;

/// Whether kiln wrote the folder as part of a run, which may be pruned or deleted.
bool belongs_to_a_run(const Path& folder) {
  const std::string name = folder.filename();
  return is_base_copy(folder) ||
         ((name.starts_with(kStepPrefix) || name.starts_with(kBestPrefix)) &&
          status_of(folder / kChecksumsName));
}

/// A folder may hold a whole model too. Transformers then also takes the adapter.
bool holds_another_adapter(const Path& folder, const Path& own_adapter) {
  std::error_code ignored;
  return is_adapter_folder(folder) &&
         !(is_hf_folder(folder) && fs::equivalent(folder, own_adapter, ignored));
}

/// Whether an adapter's folder also holds a model that is not the base that it names. PEFT would
/// take the one, and Transformers the other.
bool has_another_model(const Path& adapter, const std::string& base) {
  std::error_code ignored;
  return !base.empty() && is_hf_folder(adapter) &&
         (status_of(adapter / kHfWeightsName) || status_of(adapter / kHfIndexName)) &&
         !status_of(adapter / kChecksumsName) && !fs::equivalent(adapter, base, ignored);
}

}  // namespace

ModelSource::ModelSource(const std::string& spec, const std::string& base) {
  const std::optional<FoundAdapter> adapter = open(spec);
  if (!adapter) {
    if (!base.empty()) reject("--base is for an adapter, and --model {} is none", spec);
    return;
  }
  if (base.empty() && names_model_folder(spec) &&
      has_another_model(adapter->folder, adapter->base)) {
    reject(
        "{0} holds a whole model as well as an adapter, which names {1} as its base. Give --base "
        "{0} "
        "or --base {1} for the one to put it on; if the model has it merged in, move the adapter "
        "away",
        adapter->folder.string(), adapter->base);
  }
  open_base(*adapter, base);
  if (!names_model_folder(spec)) {
    attach_adapter(adapter->folder);
    return;
  }
  // Opening the base can take so long that a live run has replaced the adapter.
  fetch();
  with_model_folder(spec, [this](const Path& folder) { attach_adapter(folder); });
}

void ModelSource::open_base(const FoundAdapter& adapter, const std::string& given) {
  const std::string config = adapter.folder / kAdapterConfigName;
  const std::string& base = given.empty() ? adapter.base : given;
  if (base.empty()) reject("{} has no base_model_name_or_path; name the base with --base", config);
  try {
    if (open(base, adapter.folder))
      reject("{} is an adapter itself; merge it with kiln convert", base);
  } catch (const InputError& error) {
    if (!given.empty()) reject("--base {} cannot be opened: {}", given, error.what());
    reject(
        "the base that {} names cannot be opened: {}. --base names another copy of it or, for a "
        "base in 4 or 8 bits, the plain model that it was made from",
        config, error.what());
  }
}

ModelSource ModelSource::of_k_preset(int64_t depth, int64_t vocab) {
  ModelSource source;
  source.spec_ = k_preset_name(depth);
  source.config_ = k_preset(depth, vocab);
  return source;
}

std::optional<ModelSource::FoundAdapter> ModelSource::open(const std::string& spec,
                                                           const Path& own_adapter) {
  spec_ = spec;
  std::optional<FoundAdapter> adapter;
  std::error_code ignored;
  if (names_model_folder(spec)) {
    with_model_folder(spec, [&](const Path& folder) {
      if (holds_another_adapter(folder, own_adapter)) {
        adapter = {folder, base_named_by(folder)};
      } else {
        open_folder(folder);
      }
    });
  } else if (fs::exists(spec, ignored)) {
    open_file();
  } else if (const std::optional<Config> config = parse_config(spec, kGpt2Vocab)) {
    config_ = *config;
  } else if (const std::optional<HubRepo> hub = HubRepo::named(spec)) {
    adapter = open_on_hub(*hub, own_adapter);
  } else {
    reject(
        "--model {}: no such file or folder, and not a preset ({}, or k{} to k{} in steps of 2), a "
        "hub id such as openai-community/gpt2, or a shape such as "
        "layers=2,heads=2,channels=64,context=64",
        spec_, gpt2_preset_names(), kLeastDepth, kMostDepth);
  }
  return adapter;
}

std::optional<ModelSource::FoundAdapter> ModelSource::open_on_hub(const HubRepo& hub,
                                                                  const Path& own_adapter) {
  const bool has_config = hub.probe(kHfConfigName).has_value();
  if (const std::optional<Path> file = hub.probe(kAdapterConfigName);
      file && holds_another_adapter(file->parent_path(), own_adapter)) {
    // The adapter's config is checked before its weights are downloaded.
    FoundAdapter adapter{file->parent_path(), base_named_by(file->parent_path())};
    for (const char* name : {kAdapterWeightsName, kAdapterBaseName, kGenerationConfigName})
      std::ignore = hub.find(name);
    std::ignore = hub.find_tokenizer();
    return adapter;
  }
  if (!has_config && lower_case(spec_).find("gguf") != std::string::npos)
    gguf::reject_as_input(spec_);
  hub_ = hub;
  path_ = hub.get(kHfConfigName).parent_path();
  config_ = read_hf_config(path_ / kHfConfigName).config;
  return std::nullopt;
}

void ModelSource::open_folder(const Path& folder) {
  stored_ = open_hf_model(folder);
  path_ = folder;
  config_ = stored_.config;
  text_files_ = TextFiles(folder);
  const Path real = fs::canonical(folder);
  copy_name_ = belongs_to_a_run(real) ? name_for_base_copy(real) : "";
}

void ModelSource::attach_adapter(const Path& folder) {
  fetch();
  if (!adapter_) base_config_ = config_.without_lora();
  base_ = AdapterBase::read(folder, spec_);
  const std::optional<Config> recorded = parse_config(base_.shape, kGpt2Vocab);
  if (path_.empty()) {
    if (!recorded) reject("{}: its base, {}, has no weights", folder.string(), spec_);
    base_config_.vocab = recorded->vocab;  // A shape may leave that to the tokenizer.
  }
  // An adapter may have been trained with less of YaRN's context, which changes no result.
  if (recorded && base_config_.rope.scaling == RopeScaling::kYarn &&
      recorded->context < base_config_.context)
    stored_.config.context = base_config_.context = recorded->context;
  if (!base_.shape.empty() && base_.shape != to_string(base_config_))
    base_.reject_change(fmt::format("it was {}, and is {}", base_.shape, to_string(base_config_)));
  adapter_ = std::make_shared<StoredAdapter>(folder, base_config_);
  config_ = adapter_->config().without_lora();
  adapter_text_files_ = TextFiles(folder);
}

ModelSource ModelSource::with_adapter(const std::string& spec) const {
  const std::optional<FoundAdapter> found = ModelSource().open(spec);
  if (!found) reject("{} is a whole model, and not an adapter", spec);
  ModelSource adapted = *this;
  adapted.attach_adapter(found->folder);
  return adapted;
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
  if (config_.lora) base.is_nf4 = config_.lora.quantization == Quantization::kNf4;
  base.name = path_.empty() ? base.shape : fs::weakly_canonical(fs::absolute(path_)).string();
  if (hub_) base.name = hub_->pinned_name();
  if (copy_name_.empty()) return base;
  base.copy_name = copy_name_;
  base.write_copy = [source = path_, weights = stored_, text = text_files_](const Path& folder) {
    link_model_copy(source, weights, text.tokenizer().value_or(Tokenizer()), folder);
  };
  return base;
}

void ModelSource::open_file() {
  if (lower_case(Path(spec_).extension().string()) == ".json") {
    const HfConfig file = text_model_of(read_hf_config(spec_));
    stored_ = {file.config, {}, file.text};
  } else {
    path_ = spec_;
    const MappedFile file(path_);
    if (gguf::is_gguf(file)) gguf::reject_as_input(spec_);
    if (path_.extension() == ".safetensors")
      reject("--model {}: give the folder that holds it, with its config", spec_);
    stored_ = open_llmc_model(file);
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
  if (config_.multimodal) {
    for (const char* name : kProcessorNames) std::ignore = hub.find(name);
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
  const WeightSource stored = with_mask_of_run(base_weights(seed), own_folder());
  if (!adapter_ && !config_.lora) return with_vocab(stored, config_.vocab);
  const int64_t vocab = adapter_ ? adapter_->config().vocab : config_.vocab;
  const WeightSource base = with_vocab(checked_as_base(stored), vocab);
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

Quantization ModelSource::quantization() const {
  return quantization_.value_or(base_.is_nf4 ? Quantization::kNf4 : Quantization::kNone);
}

WeightSource ModelSource::checked_as_base(WeightSource weights) const {
  AdapterBase watcher = base_;
  watcher.name = spec_;
  return watcher.watching(std::move(weights));
}

WeightSource ModelSource::weights(uint64_t seed) const {
  return adapter_ && !config_.lora ? merged(unmerged_weights(seed)) : unmerged_weights(seed);
}

std::optional<Tokenizer> ModelSource::tokenizer() const {
  if (std::optional<Tokenizer> own = adapter_text_files_.tokenizer()) return own;
  if (!hub_) return text_files_.tokenizer();
  const std::optional<Path> folder = hub_->find_tokenizer();
  return folder ? TextFiles(*folder).tokenizer() : std::nullopt;
}

Tokenizer ModelSource::with_own_sampling(const Tokenizer& tokenizer) const {
  if (is_fresh()) return tokenizer;
  if (hub_) std::ignore = hub_->find(kGenerationConfigName);
  return with_sampling_of(tokenizer, {hub_ ? TextFiles(path_) : text_files_, adapter_text_files_});
}

WeightSource checked_finite(WeightSource weights, const std::string& source) {
  weights.read = [read = weights.read, family = weights.config.family,
                  source](const Parameter& parameter) {
    Tensor tensor = read(parameter);
    if (!is_all_finite(tensor))
      reject("{} is damaged: {} has values that are not finite", source,
             hf_name(parameter, *family).name);
    return tensor;
  };
  return weights;
}

}  // namespace kiln
