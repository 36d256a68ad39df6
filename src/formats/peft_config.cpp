#include "formats/peft_config.h"

#include <fmt/format.h>

#include <set>

#include "formats/hf_names.h"
#include "system/json.h"

namespace kiln {
namespace {

/// Such as "model.layers.0.mlp.up_proj".
std::string module_path(Parameter parameter, const Family& family) {
  if (parameter.is_adapter()) parameter.role = Role::kMatrix;
  const HfName name = hf_name(parameter, family);
  return name.prefix +
         (parameter.experts > 0 ? name.name : name.name.substr(0, name.name.rfind('.')));
}

/// The shortest end of the path that tells the module from the others in its block.
std::string short_name(const Parameter& parameter, const Config& config) {
  const std::string path = module_path(parameter, *config.family);
  // In a model with experts, PEFT takes an MLP's bare names for the experts' too.
  const bool is_of_mlp =
      parameter.experts > 0 || parameter.module == "up" || parameter.module == "down";
  const bool is_ambiguous = path.ends_with(".c_proj") || (config.experts > 0 && is_of_mlp);
  const std::size_t last = path.rfind('.');
  return path.substr((is_ambiguous ? path.rfind('.', last - 1) : last) + 1);
}

/// The first matrix of each kind that the blocks have.
std::vector<Parameter> kinds_of_matrix(const Config& config) {
  std::vector<Parameter> kinds;
  for (const Parameter& parameter : ParameterTable(config).parameters) {
    if (parameter.is_block_matrix() &&
        std::ranges::count(kinds, parameter.part, &Parameter::part) == 0)
      kinds.push_back(parameter);
  }
  return kinds;
}

/// The short names of the adapted stacks of experts, or else of the other adapted matrices.
std::vector<std::string> adapted_names(const Config& config, bool of_experts) {
  std::vector<std::string> names;
  for (const Parameter& matrix : kinds_of_matrix(config)) {
    if ((config.lora.targets & lora_bit(matrix.part)) != 0 && (matrix.experts > 0) == of_experts)
      names.push_back(short_name(matrix, config));
  }
  return names;
}

/// The other towers have modules of the same names, so in a multimodal model this is a pattern for
/// the whole path.
Json target_modules(const Config& config) {
  std::vector<std::string> names = adapted_names(config, false);
  if (!config.multimodal || names.empty()) return names;
  return fmt::format(R"({}{}\d+\.(\w+\.)?({}))", kMultimodalBody, config.family->hf.blocks,
                     fmt::join(names, "|"));
}

/// The experts' gates and values share an adapter, which either of an MLP's names for them asks
/// for.
bool names_half_of(const Parameter& matrix, const std::string& name) {
  return matrix.part == "experts_up" &&
         (name == "gate" || name == "gate_proj" || name == "up" || name == "up_proj");
}

/// Options that are read, or that the stored tensors reflect, or that matter only to how PEFT made
/// the adapter.
const std::set<std::string, std::less<>> kHarmless{
    "auto_mapping",         "base_model_name_or_path",
    "ensure_weight_tying",  "eva_config",
    "exclude_modules",      "fan_in_fan_out",
    "inference_mode",       "layers_pattern",
    "layers_to_transform",  "lora_alpha",
    "lora_dropout",         "megatron_core",
    "modules_to_save",      "peft_version",
    "qalora_group_size",    "r",
    "runtime_config",       "target_modules",
    "target_parameters",    "trainable_token_indices",
    "use_rslora",           "modules_to_tie",
    "target_modules_to_tie"};

bool is_plain_lora(const std::string& option, const ParsedJson& value) {
  if (kHarmless.contains(option)) return true;
  if (option == "peft_type") return value == "LORA";
  if (option == "task_type") return value.is_null() || value == "CAUSAL_LM";
  if (option == "bias") return value == "none";
  if (option == "revision") return value.is_null() || value.is_string();
  // The other ways to start, such as PiSSA, change the base's weights too.
  if (option == "init_lora_weights")
    return value.is_boolean() || value == "gaussian" || value == "eva" || value == "orthogonal";
  return value == false || value.empty();
}

std::vector<int32_t> token_ids(const ParsedJson& list, const std::string& source) {
  if (!list.is_array())
    reject("{}: trainable_token_indices has {}; expected a list of ids", source, excerpt(list));
  std::vector<int32_t> ids;
  for (const ParsedJson& id : list) {
    ids.push_back(static_cast<int32_t>(
        whole_number(id, 0, (1 << 24) - 1, source, "an id in trainable_token_indices")));
  }
  if (std::set(ids.begin(), ids.end()).size() != ids.size())
    reject("{}: trainable_token_indices has an id twice", source);
  return ids;
}

/// `indices` is a list for the embedding, or else has a list under the name of each module.
void read_token_indices(const ParsedJson& indices, const std::string& source, PeftConfig& config) {
  if (indices.is_null()) return;
  if (!indices.is_object()) {
    config.embedding_tokens = token_ids(indices, source);
    return;
  }
  for (const auto& [module, list] : indices.items()) {
    const bool is_head = module.ends_with("lm_head");
    if (!is_head && !module.ends_with("embed_tokens") && !module.ends_with("wte")) {
      reject("{}: trainable_token_indices names {}; expected the embedding or the head", source,
             excerpt(module));
    }
    (is_head ? config.head_tokens : config.embedding_tokens) = token_ids(list, source);
  }
}

/// PEFT applies a plain list to the embedding, and so also to a head that is tied to it.
Json token_indices(const Config& config) {
  const std::span<const int32_t> ids = config.lora.token_rows.ids();
  Json list = std::vector(ids.begin(), ids.end());
  if (config.tied) return list;
  return {{config.family->name_of("wte").hf, list}, {"lm_head", list}};
}

}  // namespace

PeftConfig read_peft_config(const Path& file) {
  const MappedFile mapped(file);
  const std::string source = mapped.name();
  return read_json_object(mapped.text(), source, [&](const ParsedJson& json) {
    for (const auto& [option, value] : json.items()) {
      if (!is_plain_lora(option, value))
        reject("{}: {} is {}, and kiln reads only plain LoRA", source, excerpt(option),
               excerpt(value));
    }
    const ParsedJson base = json.value("base_model_name_or_path", ParsedJson());
    if (!base.is_string() && !base.is_null())
      reject("{}: base_model_name_or_path must name the adapter's base", source);
    std::string spec = base.is_null() ? "" : base.get<std::string>();
    // As in Transformers, a folder has no revisions.
    const ParsedJson revision = json.value("revision", ParsedJson());
    std::error_code ignored;
    if (!spec.empty() && revision.is_string() && revision != "main" &&
        !std::filesystem::exists(spec, ignored))
      spec.append("@").append(revision.get<std::string>());
    const ParsedJson targets = json.value("target_modules", ParsedJson());
    PeftConfig config{
        {.rank = whole_number(json.value("r", ParsedJson(8)), 1, 4096, source, "r"),
         .alpha = json.value("lora_alpha", 8.0),
         .rank_stabilized = json.value("use_rslora", false)},
        spec,
        targets.is_array() ? targets.get<std::vector<std::string>>() : std::vector<std::string>()};
    read_token_indices(json.value("trainable_token_indices", ParsedJson()), source, config);
    if (const ParsedJson stacks = json.value("target_parameters", ParsedJson()); !stacks.is_null())
      stacks.get_to(config.target_parameters);
    config.ensures_tying = json.value("ensure_weight_tying", ParsedJson()) == true;
    return config;
  });
}

void write_peft_config(const Config& config, const std::string& base, const Path& file) {
  const LoraConfig& lora = config.lora;
  // PEFT keeps the revision of a model on the hub apart from its id.
  const std::size_t at = base.starts_with('/') ? std::string::npos : base.find('@');
  const auto whole_alpha = static_cast<int64_t>(lora.alpha);
  Json json{{"peft_type", "LORA"},
            {"task_type", "CAUSAL_LM"},
            {"base_model_name_or_path", base.substr(0, at)},
            {"revision", at == std::string::npos ? Json() : Json(base.substr(at + 1))},
            {"r", lora.rank},
            {"lora_alpha",
             static_cast<double>(whole_alpha) == lora.alpha ? Json(whole_alpha) : Json(lora.alpha)},
            {"use_rslora", lora.rank_stabilized},
            {"lora_dropout", Json::parse(fmt::format("{}", lora.dropout))},
            {"target_modules", target_modules(config)},
            {"modules_to_save", lora.trains_embeddings
                                    ? Json::array({config.family->name_of("wte").hf, "lm_head"})
                                    : Json()},
            {"fan_in_fan_out", config.family->hf.transposed},
            {"bias", "none"},
            {"inference_mode", true}};
  // PEFT before 0.15 does not know this option, so an adapter that does not need it leaves it out.
  if (lora.token_rows) json["trainable_token_indices"] = token_indices(config);
  if (const std::vector<std::string> stacks = adapted_names(config, true); !stacks.empty())
    json["target_parameters"] = stacks;
  write_file(file, to_lines(json));
}

bool is_peft_target(const Parameter& parameter, const Family& family,
                    const std::vector<std::string>& names) {
  // A name may start with what wraps the model, such as the path within a multimodal one.
  const std::string path = "." + unwrapped_name(module_path(parameter, family));
  return std::ranges::any_of(
      names, [&](const std::string& name) { return path.ends_with("." + unwrapped_name(name)); });
}

uint32_t lora_targets_named(const std::vector<std::string>& names, const Config& config,
                            const std::string& source) {
  uint32_t targets = 0;
  for (const std::string& name : names) {
    std::vector<std::string> known;
    uint32_t found = 0;
    for (const Parameter& matrix : kinds_of_matrix(config)) {
      known.push_back(short_name(matrix, config));
      if (name == "all" || name == "all-linear" || name == matrix.part ||
          is_peft_target(matrix, *config.family, {name}) ||
          is_peft_target(matrix, *config.family, {name + "_proj"}) || names_half_of(matrix, name))
        found |= lora_bit(matrix.part);
    }
    if (found == 0)
      reject("{} {}: expected all, or some of {}", source, name, fmt::join(known, ", "));
    targets |= found;
  }
  return targets;
}

}  // namespace kiln
