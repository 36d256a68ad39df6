#include "formats/hf_model.h"

#include <set>

#include "core/host_tensor.h"
#include "system/json.h"

namespace kiln {
namespace {

constexpr std::string_view kPrefix = "transformer.";

/// The fields that fix the arithmetic, at the only values that kiln computes.
Json fixed_fields() {
  return {{"model_type", "gpt2"},
          {"activation_function", "gelu_new"},
          {"layer_norm_epsilon", 1e-5},
          {"scale_attn_weights", true},
          {"scale_attn_by_inverse_layer_idx", false},
          {"add_cross_attention", false},
          {"tie_word_embeddings", true}};
}

/// Hugging Face stores a linear layer's weight as (inputs, outputs).
Shape hf_shape(const Parameter& parameter) {
  const Tensor& tensor = parameter.tensor;
  return parameter.is_linear_weight() ? Shape{tensor.cols(), tensor.rows()} : tensor.shape();
}

Config config_from(const ParsedJson& json, const std::string& source) {
  const ParsedJson fixed = fixed_fields();
  for (const auto& [field, value] : fixed.items()) {
    if (!json.contains(field) || json[field] == value) continue;
    // Other names for the same formula.
    if (field == "activation_function" &&
        (json[field] == "gelu_pytorch_tanh" || json[field] == "gelu_fast"))
      continue;
    reject("{}: {} is {}, and kiln computes only {}", source, field, excerpt(json[field]),
           excerpt(value));
  }
  if (const ParsedJson pruned = json.value("pruned_heads", ParsedJson()); !pruned.empty()) {
    reject("{}: pruned_heads is {}, and kiln computes all heads", source, excerpt(pruned));
  }
  const auto size = [&](const char* field) {
    return whole_number(json.value(field, ParsedJson()), 1, INT32_MAX, source, field);
  };
  const Config config{size("n_layer"), size("n_head"), size("n_embd"), size("n_positions"),
                      size("vocab_size")};
  config.validate(source);
  if (const ParsedJson inner = json.value("n_inner", ParsedJson());
      !inner.is_null() && inner != 4 * config.channels) {
    reject("{}: n_inner is {}, and kiln computes only 4 × n_embd", source, excerpt(inner));
  }
  return config;
}

std::vector<Path> weight_files(const Path& folder) {
  if (std::filesystem::exists(folder / kHfWeightsName)) return {folder / kHfWeightsName};
  if (!std::filesystem::exists(folder / kHfIndexName)) {
    reject("{} has neither {} nor {}; kiln reads only safetensors", folder.string(), kHfWeightsName,
           kHfIndexName);
  }
  std::vector<Path> paths;
  for (const std::string& name : files_in_index(folder / kHfIndexName))
    paths.push_back(folder / name);
  return paths;
}

/// A folder's tensors, each checked against its config.
class StoredModel {
 public:
  explicit StoredModel(const Path& folder)
      : config_(read_hf_config(folder)), reader_(weight_files(folder)) {
    for (const Parameter& parameter : Weights::layout_of(config_).parameters)
      reader_.check(name_of(parameter), hf_shape(parameter));
    if (const std::string extra = fmt::format("{}h.{}.ln_1.weight", prefix(), config_.layers);
        reader_.contains(extra)) {
      reject("{}: it has the tensor {}, but n_layer is {}", folder.string(), extra, config_.layers);
    }
  }

  [[nodiscard]] Weights read() const {
    Weights weights = host_weights(config_);
    for (const Parameter& parameter : weights.parameters) {
      const Tensor stored =
          parameter.is_linear_weight() ? host_tensor(hf_shape(parameter)) : parameter.tensor;
      reader_.read(name_of(parameter), stored);
      if (parameter.is_linear_weight()) convert_on_host(transposed(stored), parameter.tensor);
    }
    return weights;
  }

 private:
  [[nodiscard]] std::string prefix() const {
    return std::string(reader_.contains("wpe.weight") ? "" : kPrefix);
  }
  [[nodiscard]] std::string name_of(const Parameter& parameter) const {
    // Of two tied tensors, a writer keeps one, and some keep the head.
    const std::string name = prefix() + parameter.name;
    return parameter.offset == 0 && !reader_.contains(name) && reader_.contains("lm_head.weight")
               ? "lm_head.weight"
               : name;
  }

  Config config_;
  SafetensorsReader reader_;
};

}  // namespace

bool is_hf_folder(const Path& folder) { return std::filesystem::exists(folder / kHfConfigName); }

Config read_hf_config(const Path& folder) {
  const MappedFile file(folder / kHfConfigName);
  return read_json_object(file.text(), file.name(),
                          [&](const ParsedJson& json) { return config_from(json, file.name()); });
}

std::vector<std::string> files_in_index(const Path& index) {
  const MappedFile file(index);
  std::set<std::string> names;
  read_json_object(file.text(), file.name(), [&](const ParsedJson& json) {
    for (const ParsedJson& name : json.at("weight_map")) {
      if (Path(name.get<std::string>()).has_parent_path())
        reject("{}: {} is not a file beside it", file.name(), excerpt(name));
      names.insert(name.get<std::string>());
    }
  });
  if (names.empty()) reject("{}: its weight_map names no file", file.name());
  return {names.begin(), names.end()};
}

void check_hf_model(const Path& folder) { std::ignore = StoredModel(folder); }

Weights read_hf_model(const Path& folder) { return StoredModel(folder).read(); }

std::vector<LazyTensor> hf_tensors(const Weights& weights, const std::string& prefix) {
  std::vector<LazyTensor> tensors;
  tensors.reserve(weights.parameters.size());
  for (const Parameter& parameter : weights.parameters) {
    tensors.push_back({prefix + parameter.name, hf_shape(parameter),
                       [tensor = parameter.tensor, transpose = parameter.is_linear_weight()] {
                         return transpose ? transposed(tensor) : tensor;
                       }});
  }
  return tensors;
}

void write_hf_model(const Weights& weights, std::optional<int32_t> end_of_text,
                    const Path& folder) {
  const Config& config = weights.config;
  const Json boundary = end_of_text ? Json(*end_of_text) : Json();
  Json json = fixed_fields();
  json.update(Json{{"architectures", Json::array({"GPT2LMHeadModel"})},
                   {"n_layer", config.layers},
                   {"n_head", config.heads},
                   {"n_embd", config.channels},
                   {"n_positions", config.context},
                   {"n_ctx", config.context},
                   {"vocab_size", config.vocab},
                   {"bos_token_id", boundary},
                   {"eos_token_id", boundary}});
  make_folder(folder);
  write_safetensors(hf_tensors(weights, std::string(kPrefix)), folder / kHfWeightsName);
  write_file(folder / kHfConfigName, to_lines(json));
}

}  // namespace kiln
