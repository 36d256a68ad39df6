#include "formats/peft.h"

#include "core/check.h"
#include "formats/hf_names.h"

namespace kiln {
namespace {

constexpr const char* kPeftPrefix = "base_model.model.";
constexpr const char* kPeftHead = "lm_head.weight";

Path weights_in(const Path& folder) {
  if (!std::filesystem::exists(folder / kAdapterWeightsName))
    reject("{} has no {}; kiln reads only safetensors", folder.string(), kAdapterWeightsName);
  return folder / kAdapterWeightsName;
}

}  // namespace

bool is_adapter_folder(const Path& folder) {
  return std::filesystem::exists(folder / kAdapterConfigName);
}

StoredAdapter::StoredAdapter(const Path& folder, const Config& base)
    : folder_(folder), reader_({weights_in(folder)}), config_(base) {
  const PeftConfig file = read_peft_config(folder / kAdapterConfigName);
  config_.lora = file.lora;
  Names unused;  // By their unwrapped names.
  for (const std::string& name : reader_.names()) {
    if (const auto [other, is_new] = unused.emplace(unwrapped_name(name), name); !is_new)
      reject("{}: {} and {} name the same tensor", folder.string(), other->second, name);
  }
  find_embeddings(unused);
  find_adapters(unused, file.target_modules);
  if (!unused.empty()) {
    reject(
        "{}: it has the tensor {}; kiln reads adapters on the blocks' matrices that its config "
        "names, and whole embeddings and heads",
        folder.string(), unused.begin()->second);
  }
  if (config_.lora.targets == 0) reject("{}: it holds no adapter", folder.string());
  for (const Parameter& parameter : ParameterTable(config_).parameters) {
    if (has(parameter)) reader_.check(stored_names_.at(parameter.name()), parameter.shape);
    if (parameter.is_adapter() && !has(parameter)) covers_all_blocks_ = false;
  }
}

void StoredAdapter::find_embeddings(Names& unused) {
  const Parameter wte = ParameterTable(config_).parameters.front();
  const auto embedding = unused.extract(hf_name(wte, config_.arch).name);
  const auto head = unused.extract(kPeftHead);
  if (!embedding && !head) return;
  config_.lora.trains_embeddings = true;
  if (embedding && head)
    config_.vocab = std::max(config_.vocab, reader_.shape_of(head.mapped())[0]);
  const Shape shape{config_.vocab, config_.channels};
  // PEFT trains a copy of each, which ends their tie.
  config_.tied = config_.tied && embedding && head &&
                 reader_.are_equal(embedding.mapped(), head.mapped(), shape);
  if (embedding) stored_names_[wte.name()] = embedding.mapped();
  if (head) stored_names_["head.weight"] = head.mapped();
}

void StoredAdapter::find_adapters(Names& unused, const std::vector<std::string>& target_modules) {
  uint32_t targets = 0;
  for (const Parameter& parameter : ParameterTable(config_).parameters) {
    if (parameter.role != Role::kLoraA) continue;
    if (!target_modules.empty() && !is_peft_target(parameter, config_.arch, target_modules))
      continue;
    Parameter b = parameter;
    b.role = Role::kLoraB;
    const std::string a_name = hf_name(parameter, config_.arch).name;
    const std::string b_name = hf_name(b, config_.arch).name;
    if (unused.contains(a_name) != unused.contains(b_name))
      reject("{}: it has only one of {} and {}", folder_.string(), a_name, b_name);
    if (!unused.contains(a_name)) continue;
    stored_names_[parameter.name()] = unused.extract(a_name).mapped();
    stored_names_[b.name()] = unused.extract(b_name).mapped();
    targets |= lora_bit(parameter.part);
  }
  config_.lora.targets = targets;
}

Tensor StoredAdapter::read(const Parameter& parameter) const {
  return reader_.read(stored_names_.at(parameter.name()), parameter.shape);
}

void write_peft_adapter(const WeightSource& weights, const AdapterBase& base, const Path& folder) {
  const Config& config = weights.config;
  std::vector<LazyTensor> tensors;
  for (const Parameter& parameter : ParameterTable(config).parameters) {
    if (!parameter.trainable) continue;
    const HfName name = hf_name(parameter, config.arch);
    const auto read = [&weights, parameter] { return weights.read(parameter); };
    tensors.push_back({kPeftPrefix + name.prefix + name.name, parameter.shape, read});
    if (parameter.module == "wte" && config.tied)
      tensors.push_back({std::string(kPeftPrefix) + kPeftHead, parameter.shape, read});
  }
  make_folder(folder);
  write_safetensors(tensors, folder / kAdapterWeightsName);
  write_peft_config(config, base.name, folder / kAdapterConfigName);
  base.write(folder);
}

}  // namespace kiln
