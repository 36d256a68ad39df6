#include "io/hf_model.h"

#include "core/host_tensor.h"
#include "io/json.h"

namespace kiln {
namespace {

constexpr std::string_view kConfigName = "config.json";
constexpr std::string_view kWeightsName = "model.safetensors";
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

Config config_from(const Json& json, const std::string& source) {
  const Json fixed = fixed_fields();
  for (const auto& [field, value] : fixed.items()) {
    if (!json.contains(field) || json[field] == value) continue;
    if (field == "activation_function" && json[field] == "gelu_pytorch_tanh") continue;
    reject("{}: {} is {}, and kiln computes only {}", source, field, to_line(json[field]),
           to_line(value));
  }
  const auto integer = [&](const char* field) {
    if (!json.contains(field) || !json[field].is_number_integer()) {
      reject("{}: expected a whole number for {}", source, field);
    }
    return json[field].get<int64_t>();
  };
  const Config config{integer("n_layer"), integer("n_head"), integer("n_embd"),
                      integer("n_positions"), integer("vocab_size")};
  config.validate(source);
  if (const Json inner = json.value("n_inner", Json());
      !inner.is_null() && inner != 4 * config.channels) {
    reject("{}: n_inner is {}, and kiln computes only 4 × n_embd", source, to_line(inner));
  }
  return config;
}

}  // namespace

bool is_hf_folder(const Path& folder) { return std::filesystem::exists(folder / kConfigName); }

Config read_hf_config(const Path& folder) {
  const MappedFile file(folder / kConfigName);
  const Config config = read_json_object(
      file.text(), file.name(), [&](const Json& json) { return config_from(json, file.name()); });
  const MappedFile weights(folder / kWeightsName);
  if (const int64_t least = config.parameter_count() * size_of(DType::kBF16);
      weights.size() < least) {
    reject("{} is cut short or belongs to another model: {} needs at least {} bytes, found {}",
           weights.name(), to_string(config), least, weights.size());
  }
  return config;
}

Weights read_hf_model(const Path& folder) {
  const Config config = read_hf_config(folder);
  const SafetensorsReader reader(folder / kWeightsName);
  const std::string prefix(reader.contains("wte.weight") ? "" : kPrefix);
  Weights weights = host_weights(config);
  for (const Parameter& parameter : weights.parameters) {
    const Tensor stored = reader.read(prefix + parameter.name, hf_shape(parameter));
    if (!is_real(stored.dtype())) {
      reject("{}: {} holds integers", (folder / kWeightsName).string(), parameter.name);
    }
    convert_on_host(
        parameter.is_linear_weight() ? transposed(with_dtype(stored, DType::kF32)) : stored,
        parameter.tensor);
  }
  return weights;
}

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
  write_safetensors(hf_tensors(weights, std::string(kPrefix)), folder / kWeightsName);
  write_file(folder / kConfigName, json.dump(2) + "\n");
}

}  // namespace kiln
