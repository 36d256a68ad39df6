#include "formats/peft.h"

#include "core/check.h"
#include "core/host_tensor.h"
#include "formats/hf_layout.h"

namespace kiln {
namespace {

constexpr const char* kPeftPrefix = "base_model.model.";
constexpr const char* kLoraA = ".lora_A.weight";
constexpr const char* kLoraB = ".lora_B.weight";
constexpr const char* kPeftHead = "lm_head.weight";

Path weights_in(const Path& folder) {
  if (!std::filesystem::exists(folder / kAdapterWeightsName))
    reject("{} has no {}; kiln reads only safetensors", folder.string(), kAdapterWeightsName);
  return folder / kAdapterWeightsName;
}

/// PEFT wraps the experts' module once for each stack that it adapts, the first innermost. So the
/// names in its files tell the stacks apart only by their depth.
std::string nested_name(const std::string& name, const Parameter& adapter, uint32_t targets) {
  if (adapter.experts == 0) return name;
  const bool is_inner = adapter.part == "experts_up" && (targets & lora_bit("experts_down")) != 0;
  const std::size_t module_end = name.rfind('.', name.size() - adapter.suffix().size() - 1);
  return name.substr(0, module_end).append(is_inner ? ".base_layer" : "").append(adapter.suffix());
}

/// The name by which a stored tensor is looked up. For the experts' adapters, that undoes
/// `nested_name`.
std::string lookup_name(const std::string& stored,
                        const std::vector<std::string>& target_parameters) {
  const auto is_target = [&](std::string_view stack) {
    return std::ranges::any_of(target_parameters,
                               [&](const std::string& name) { return name.ends_with(stack); });
  };
  std::string name = unwrapped_name(stored);
  const std::size_t at = name.find(".experts.lora_");
  if (at == std::string::npos) return name;
  const bool is_down =
      is_target("down_proj") && stored.find(".experts.base_layer.") == std::string::npos;
  return name.insert(name.find(".lora_", at), is_down ? ".down_proj" : ".gate_up_proj");
}

}  // namespace

bool is_adapter_folder(const Path& folder) {
  return std::filesystem::exists(folder / kAdapterConfigName);
}

StoredAdapter::StoredAdapter(const Path& folder, Config base)
    : folder_(folder), reader_({weights_in(folder)}), config_(std::move(base)) {
  const PeftConfig file = read_peft_config(folder / kAdapterConfigName);
  config_.lora = file.lora;
  Names unused;  // By their unwrapped names.
  for (const std::string& name : reader_.names()) {
    if (const auto [other, is_new] =
            unused.emplace(lookup_name(name, file.target_parameters), name);
        !is_new)
      reject("{}: {} and {} name the same tensor", folder.string(), other->second, name);
  }
  find_embeddings(unused, file);
  find_adapters(unused, file.target_modules);
  find_layer_projection(unused);
  if (!config_.family->hf.multimodal_class.empty()) pass_over_untrained(unused);
  if (!unused.empty()) {
    reject(
        "{}: it has the tensor {}; kiln reads adapters on the matrices that its config names, and "
        "whole embeddings and heads or rows of them",
        folder.string(), unused.begin()->second);
  }
  if (config_.lora.targets == 0 && embedding_.a.empty() && head_.a.empty())
    reject("{}: it holds no adapter", folder.string());
  for (const Parameter& parameter : ParameterTable(config_).parameters) {
    if (has(parameter))
      reader_.check(stored_names_.at(parameter.name()),
                    stored_shape(parameter, hf_name(parameter, *config_.family)));
    if (parameter.is_adapter() && !has(parameter)) covers_all_blocks_ = false;
  }
}

StoredAdapter::Table StoredAdapter::find_table(Names& unused, const Parameter& table,
                                               const PeftConfig& file) const {
  const std::string weight = hf_name(table, *config_.family).name;
  const auto take = [&](const char* suffix) {
    const auto found = unused.extract(weight.substr(0, weight.rfind('.') + 1) + suffix);
    return found ? found.mapped() : std::string();
  };
  const bool is_head = table.role == Role::kHead;
  Table found{.tokens = is_head ? file.head_tokens : file.embedding_tokens};
  // Beside a trained table, PEFT may store the untrained one, and the trained one once more.
  for (const char* suffix : {"token_adapter.weight", "weight", "modules_to_save.weight"}) {
    if (std::string name = take(suffix); !name.empty()) found.whole = std::move(name);
  }
  if (!found.whole.empty()) take("original_module.weight");
  take("token_adapter.trainable_tokens_original");
  if (!found.tokens.empty() || !file.embedding_tokens.empty())
    found.rows = take("token_adapter.trainable_tokens_delta");
  if (file.target_modules.empty() || file.ensures_tying ||
      is_peft_target(table, *config_.family, file.target_modules)) {
    found.a = take(is_head ? "lora_A.weight" : "lora_embedding_A");
    found.b = take(is_head ? "lora_B.weight" : "lora_embedding_B");
  }
  if (found.a.empty() != found.b.empty())
    reject("{}: it has {}{} without LoRA's other matrix", folder_.string(), found.a, found.b);
  return found;
}

bool StoredAdapter::keeps_tie(const PeftConfig& file) const {
  if (file.ensures_tying) return true;
  if (!embedding_.a.empty() || !head_.a.empty() || embedding_.tokens != head_.tokens) return false;
  if (embedding_.whole == head_.whole) return true;
  // PEFT trains a copy of each table in `modules_to_save`, which ends their tie.
  return !embedding_.whole.empty() && !head_.whole.empty() &&
         reader_.are_equal(embedding_.whole, head_.whole, reader_.shape_of(head_.whole));
}

void StoredAdapter::check(const Table& table, bool is_head) const {
  const int64_t rank = config_.lora.rank;
  if (!table.a.empty()) {
    reader_.check(table.a, {rank, is_head ? config_.channels : config_.vocab});
    reader_.check(table.b, {is_head ? config_.vocab : config_.channels, rank});
  }
  if (table.rows.empty() != table.tokens.empty()) {
    reject("{}: its trainable_token_indices and its tensors disagree on the {}", folder_.string(),
           is_head ? "head" : "embedding");
  }
  if (!table.rows.empty()) reader_.check(table.rows, {std::ssize(table.tokens), config_.channels});
}

/// Trained rows just beyond the base's are those of new tokens, and so enlarge the vocabulary.
void StoredAdapter::add_new_tokens() {
  const std::vector<int32_t>& tokens = embedding_.tokens;
  const int64_t end = config_.vocab + std::ssize(tokens);
  for (const std::vector<int32_t>& ids : {tokens, head_.tokens}) {
    for (const int32_t id : ids) {
      if (id >= end)
        reject("{}: it trains the token {}, which its base lacks", folder_.string(), id);
      config_.vocab = std::max<int64_t>(config_.vocab, id + 1);
    }
  }
}

void StoredAdapter::find_embeddings(Names& unused, const PeftConfig& file) {
  const Parameter wte{.module = "wte", .part = "wte", .role = Role::kEmbedding, .shape = {}};
  const Parameter head{.module = "head", .part = "head", .role = Role::kHead, .shape = {}};
  embedding_ = find_table(unused, wte, file);
  head_ = find_table(unused, head, file);
  // The table under LoRA or under trained rows is no copy, so a tied one is the other table too.
  const auto share_whole = [](const Table& one, Table& other) {
    if (other.whole.empty() && !(one.a + one.rows).empty()) other.whole = one.whole;
  };
  if (config_.tied) {
    share_whole(embedding_, head_);
    share_whole(head_, embedding_);
    if (head_.tokens.empty() || head_.tokens == embedding_.tokens) {
      head_.tokens = embedding_.tokens;
      head_.rows = embedding_.rows;
    }
    config_.tied = keeps_tie(file);
  }
  if (config_.tied) head_ = {};

  // Resizing a model to its tokenizer may also take rows away, such as Qwen's padding.
  if (!embedding_.whole.empty() && (config_.tied || !head_.whole.empty())) config_.vocab = 1;
  for (const auto& [parameter, table] : {std::pair(&wte, &embedding_), {&head, &head_}}) {
    if (table->whole.empty()) continue;
    stored_names_[parameter->name()] = table->whole;
    config_.vocab = std::max(config_.vocab, reader_.shape_of(table->whole)[0]);
  }
  add_new_tokens();
  check(embedding_, false);
  check(head_, true);

  const std::vector<int32_t>& tokens = embedding_.tokens;
  const bool has_more = !(embedding_.whole + embedding_.a + head_.whole + head_.a).empty();
  config_.lora.trains_embeddings = has_more || std::ssize(tokens) > TokenRows::kMost ||
                                   (!config_.tied && tokens != head_.tokens);
  if (config_.lora.trains_embeddings) return;
  for (const int32_t id : tokens) config_.lora.token_rows.add(id);
  for (const Parameter& parameter : ParameterTable(config_).parameters) {
    if (parameter.is_token_rows)
      stored_names_[parameter.name()] = (parameter.role == Role::kHead ? head_ : embedding_).rows;
  }
}

void StoredAdapter::find_adapters(Names& unused, const std::vector<std::string>& target_modules) {
  uint32_t targets = 0;
  for (const Parameter& parameter : ParameterTable(config_).parameters) {
    if (parameter.role != Role::kLoraA) continue;
    if (!target_modules.empty() && parameter.experts == 0 &&
        !is_peft_target(parameter, *config_.family, target_modules))
      continue;
    Parameter b = parameter;
    b.role = Role::kLoraB;
    const std::string a_name = hf_name(parameter, *config_.family).name;
    const std::string b_name = hf_name(b, *config_.family).name;
    if (unused.contains(a_name) != unused.contains(b_name))
      reject("{}: it has only one of {} and {}", folder_.string(), a_name, b_name);
    if (!unused.contains(a_name)) continue;
    stored_names_[parameter.name()] = unused.extract(a_name).mapped();
    stored_names_[b.name()] = unused.extract(b_name).mapped();
    targets |= lora_bit(parameter.part);
  }
  config_.lora.targets = targets;
}

/// PEFT's "all-linear" also adapts the matrix that makes the layers' embeddings. kiln merges that.
void StoredAdapter::find_layer_projection(Names& unused) {
  const std::string module(config_.family->name_of("layer_proj").hf);
  if (config_.layer_input_size == 0 || !unused.contains(module + kLoraA) ||
      !unused.contains(module + kLoraB))
    return;
  layer_projection_ = {.a = unused.extract(module + kLoraA).mapped(),
                       .b = unused.extract(module + kLoraB).mapped()};
  reader_.check(layer_projection_.a, {config_.lora.rank, config_.channels});
  reader_.check(layer_projection_.b,
                {config_.layers * config_.layer_input_size, config_.lora.rank});
  covers_all_blocks_ = false;
}

/// An adapter that was trained on text may have matrices for the other towers too. Their B is still
/// zero, so they change nothing.
void StoredAdapter::pass_over_untrained(Names& unused) const {
  for (const auto& [name, stored] : Names(unused)) {
    if (!name.ends_with(kLoraB)) continue;
    const Tensor b = reader_.raw(stored).bytes;
    if (std::ranges::any_of(elements<uint8_t>(b), std::identity())) continue;
    unused.erase(name);
    unused.erase(name.substr(0, name.rfind(kLoraB)) + kLoraA);
  }
}

Tensor StoredAdapter::read(const Parameter& parameter) const {
  const HfName name = hf_name(parameter, *config_.family);
  const Tensor stored =
      reader_.read(stored_names_.at(parameter.name()), stored_shape(parameter, name));
  return applied_to(parameter, from_stored(stored, parameter, name));
}

Tensor StoredAdapter::applied_to(const Parameter& parameter, Tensor base) const {
  const auto read = [&](const std::string& name) {
    return with_dtype(reader_.read(name, reader_.shape_of(name)), DType::kF32);
  };
  const auto scale = static_cast<float>(config_.lora.scale());
  if (parameter.module == "layer_proj" && !layer_projection_.a.empty())
    return plus_low_rank(base, scale, read(layer_projection_.b), read(layer_projection_.a));
  if (!parameter.is_vocabulary()) return base;
  const bool is_head = parameter.role == Role::kHead;
  const Table& table = is_head ? head_ : embedding_;
  if (!table.a.empty()) {
    base = is_head
               ? plus_low_rank(base, scale, read(table.b), read(table.a))
               : plus_low_rank(base, scale, transposed(read(table.a)), transposed(read(table.b)));
  }
  return table.rows.empty() ? base : with_rows(base, table.tokens, read(table.rows));
}

void write_peft_adapter(const WeightSource& weights, const AdapterBase& base, const Path& folder) {
  const Config& config = weights.config;
  std::vector<LazyTensor> tensors;
  for (const Parameter& parameter : ParameterTable(config).parameters) {
    if (!parameter.trainable) continue;
    HfName name = hf_name(parameter, *config.family);
    if (config.multimodal && !name.prefix.empty()) name.prefix = kMultimodalBody;
    const auto read = [&weights, parameter, name] {
      return to_stored(weights.read(parameter), parameter, name);
    };
    tensors.push_back(
        {kPeftPrefix + name.prefix + nested_name(name.name, parameter, config.lora.targets),
         stored_shape(parameter, name), read});
    if (parameter.module == "wte" && config.tied)
      tensors.push_back({std::string(kPeftPrefix) + kPeftHead, parameter.shape, read});
  }
  make_folder(folder);
  write_safetensors(tensors, folder / kAdapterWeightsName);
  write_peft_config(config, base.name, folder / kAdapterConfigName);
  base.write(folder);
}

}  // namespace kiln
