#include "formats/hf_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

namespace kiln {
namespace {

using enum Architecture;

constexpr const char* kExportDtypeField = "kiln_export_dtype";

/// The fields of one JSON object, where null counts as absent.
class Fields {
 public:
  Fields(ParsedJson json, const std::string& source) : json_(std::move(json)), source_(source) {}

  [[nodiscard]] const ParsedJson& json() const { return json_; }
  [[nodiscard]] const std::string& source() const { return source_; }
  [[nodiscard]] bool has(const char* field) const {
    return json_.contains(field) && !json_[field].is_null();
  }

  [[nodiscard]] int64_t whole(const char* field, int64_t otherwise, int64_t low = 1) const {
    return has(field) ? whole_number(json_[field], low, INT32_MAX, source_, field) : otherwise;
  }
  [[nodiscard]] double real(const char* field, double otherwise) const {
    if (has(field) && !json_[field].is_number()) refuse(field, "expected a number");
    return has(field) ? json_[field].get<double>() : otherwise;
  }
  [[nodiscard]] bool flag(const char* field, bool otherwise) const {
    if (has(field) && !json_[field].is_boolean()) refuse(field, "expected true or false");
    return has(field) ? json_[field].get<bool>() : otherwise;
  }
  template <std::size_t Count>
  [[nodiscard]] std::size_t choice(const char* field,
                                   const std::array<std::string_view, Count>& names) const {
    if (!has(field)) return 0;
    const auto found =
        std::ranges::find(names, json_[field].is_string() ? json_[field].get<std::string>() : "");
    if (found == names.end())
      refuse(field, fmt::format("and kiln computes only {}", fmt::join(names, ", ")));
    return found - names.begin();
  }

  /// Refuses the field unless it is absent or has one of the values that kiln computes.
  void require(const char* field, const std::vector<ParsedJson>& values) const {
    if (has(field) && std::ranges::count(values, json_[field]) == 0)
      refuse(field, "and kiln computes only " + excerpt(values.front()));
  }
  [[noreturn]] void refuse(const std::string& field, std::string_view why) const {
    reject("{}: {} is {}, {}", source_, field, excerpt(json_.value(field, ParsedJson())), why);
  }

 private:
  ParsedJson json_;
  const std::string& source_;
};

Config gpt2_from(const Fields& f) {
  // These three name the same formula.
  f.require("activation_function", {"gelu_new", "gelu_pytorch_tanh", "gelu_fast"});
  f.require("scale_attn_weights", {true});
  f.require("scale_attn_by_inverse_layer_idx", {false});
  f.require("add_cross_attention", {false});
  const auto size = [&](const char* field, const char* alias, int64_t otherwise) {
    return f.whole(alias, f.whole(field, otherwise));
  };
  Config config{size("n_layer", "num_hidden_layers", 12), size("n_head", "num_attention_heads", 12),
                size("n_embd", "hidden_size", 768),
                size("n_positions", "max_position_embeddings", 1024),
                f.whole("vocab_size", kGpt2Vocab)};
  config.mlp = f.whole("n_inner", config.mlp);
  config.norm_epsilon = f.real("layer_norm_epsilon", config.norm_epsilon);
  config.tied = f.flag("tie_word_embeddings", true);
  return config;
}

void read_yarn(const Fields& f, int64_t context, RopeConfig& rope) {
  const auto unless_zero = [&](const char* field, double otherwise) {
    return f.real(field, 0) != 0 ? f.real(field, 0) : otherwise;
  };
  rope.factor =
      f.real("factor", static_cast<double>(context) / static_cast<double>(rope.original_context));
  rope.fast_turns = unless_zero("beta_fast", 32);
  rope.slow_turns = unless_zero("beta_slow", 1);
  rope.truncate = f.flag("truncate", true);
  const auto growth = [&](double rate) {
    return 1 + 0.1 * rate * std::log(std::max(rope.factor, 1.0));
  };
  const double over = f.real("mscale", 0);
  const double under = f.real("mscale_all_dim", 0);
  rope.attention_factor = f.real(
      "attention_factor", over != 0 && under != 0 ? growth(over) / growth(under) : growth(1));
}

/// Up to Transformers 4 there are `rope_theta` and `rope_scaling`, and from 5 on `rope_parameters`.
/// Where a file has both objects, the older one counts.
RopeConfig rope_from(const Fields& model, int64_t context) {
  const char* name = model.has("rope_scaling") && !model.json()["rope_scaling"].empty()
                         ? "rope_scaling"
                         : "rope_parameters";
  const Fields f(model.has(name) ? model.json()[name] : ParsedJson::object(), model.source());
  if (!f.json().is_object() || std::ranges::any_of(f.json(), &ParsedJson::is_structured))
    model.refuse(name, "and kiln takes one set of numbers for all layers");
  for (const Fields* place : {&model, &f}) place->require("partial_rotary_factor", {1});
  RopeConfig rope{.theta = f.real("rope_theta", model.real("rope_theta", RopeConfig().theta)),
                  .scaling = static_cast<RopeScaling>(
                      f.choice(f.has("rope_type") ? "rope_type" : "type", kRopeScalingNames))};
  if (rope.scaling == RopeScaling::kNone) return rope;
  const auto required = [&](const char* field) {
    if (!f.has(field)) model.refuse(name, fmt::format("which lacks {}", field));
    return f.real(field, 0);
  };
  if (rope.scaling != RopeScaling::kYarn) rope.factor = required("factor");
  if (rope.scaling == RopeScaling::kLinear) return rope;
  constexpr const char* kOriginal = "original_max_position_embeddings";
  rope.original_context = model.whole(kOriginal, f.whole(kOriginal, context));
  if (rope.scaling == RopeScaling::kYarn) {
    read_yarn(f, context, rope);
  } else {
    rope.slow_turns = required("low_freq_factor");
    rope.fast_turns = required("high_freq_factor");
  }
  return rope;
}

Json layer_types(const Config& config) {
  Json types = Json::array();
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    types.push_back(config.window > 0 && layer >= config.first_window_layer ? "sliding_attention"
                                                                            : "full_attention");
  }
  return types;
}

void read_window(const Fields& f, Config& config) {
  const bool is_qwen = config.arch == kQwen2 || config.arch == kQwen3;
  if (config.arch == kMistral || (is_qwen && f.flag("use_sliding_window", false))) {
    // Here null is not the same as absent.
    config.window = f.whole("sliding_window", f.json().contains("sliding_window") ? 0 : 4096);
  }
  if (is_qwen && config.window > 0) {
    const ParsedJson types = f.json().value("layer_types", ParsedJson());
    config.first_window_layer = types.is_array()
                                    ? std::count(types.begin(), types.end(), "full_attention")
                                    : f.whole("max_window_layers", 28, 0);
    if (config.first_window_layer >= config.layers) config.window = config.first_window_layer = 0;
  }
  if (f.has("layer_types") && config.layers <= 1024 &&
      f.json()["layer_types"] != ParsedJson(layer_types(config)))
    f.refuse("layer_types", "and kiln computes only a window on all layers from some layer on");
}

Config llama_from(const Fields& f, Architecture arch) {
  f.require("hidden_act", {"silu", "swish"});
  f.require("rope_interleaved", {false});
  if (f.has("auto_map")) f.refuse("auto_map", "and kiln runs no code that comes with a model");
  struct Defaults {
    int64_t vocab, mlp, context, kv_heads;
  };
  Defaults defaults{151936, 22016, 32768, 32};
  if (arch == kLlama) defaults = {32000, 11008, 2048, 0};
  if (arch == kMistral) defaults = {32000, 14336, 131072, 8};
  Config config{
      f.whole("num_hidden_layers", 32),      f.whole("num_attention_heads", 32),
      f.whole("hidden_size", 4096),          f.whole("max_position_embeddings", defaults.context),
      f.whole("vocab_size", defaults.vocab), arch};
  const bool one_for_each = arch == kLlama || f.json().contains("num_key_value_heads");
  config.kv_heads = f.whole("num_key_value_heads", one_for_each ? config.heads : defaults.kv_heads);
  config.head_size = f.whole("head_dim", arch == kQwen3 ? 128 : config.head_size);
  config.mlp = f.whole("intermediate_size", defaults.mlp);
  config.norm_epsilon = f.real("rms_norm_eps", 1e-6);
  config.tied = f.flag("tie_word_embeddings", false);
  if (arch == kLlama || arch == kQwen3)
    config.qkv_bias = config.proj_bias = f.flag("attention_bias", false);
  if (arch == kLlama) config.mlp_bias = f.flag("mlp_bias", false);
  config.rope = rope_from(f, config.context);
  read_window(f, config);
  return config;
}

/// Model cards tell users to add YaRN to the config, and to leave max_position_embeddings as it is.
void extend_context(Config& config) {
  constexpr double kLongest = 1 << 24;
  if (config.rope.scaling != RopeScaling::kYarn) return;
  const double extended = static_cast<double>(config.rope.original_context) * config.rope.factor;
  config.context = std::max(config.context, static_cast<int64_t>(std::min(extended, kLongest)));
}

Config config_from(const Fields& f, Context context) {
  const auto arch = static_cast<Architecture>(f.choice("model_type", kArchitectureNames));
  // GPT-2's oldest files name no type. Any other JSON file would read as GPT-2 with its defaults.
  if (!f.has("model_type") && !f.has("n_embd"))
    f.refuse("model_type", "so this is no model's config");
  if (f.has("quantization_config"))
    f.refuse("quantization_config", "and kiln reads only plain weights");
  if (f.has("pruned_heads") && !f.json()["pruned_heads"].empty())
    f.refuse("pruned_heads", "and kiln computes all heads");
  if (f.has("per_layer_config") && !f.json()["per_layer_config"].empty())
    f.refuse("per_layer_config", "and kiln's layers are all alike");
  f.require("is_causal", {true});
  Config config = arch == kGpt2 ? gpt2_from(f) : llama_from(f, arch);
  if (const double range = f.real("initializer_range", 0); range > 0)
    config.initial_deviation = range;
  config.validate(f.source());
  if (context == Context::kExtended) extend_context(config);
  return config;
}

Json gpt2_json(const Config& c) {
  return {{"architectures", Json::array({"GPT2LMHeadModel"})},
          {"activation_function", "gelu_new"},
          {"layer_norm_epsilon", c.norm_epsilon},
          {"scale_attn_weights", true},
          {"scale_attn_by_inverse_layer_idx", false},
          {"add_cross_attention", false},
          {"n_layer", c.layers},
          {"n_head", c.heads},
          {"n_embd", c.channels},
          {"n_inner", c.mlp == 4 * c.channels ? Json() : Json(c.mlp)},
          {"n_positions", c.context},
          {"n_ctx", c.context}};
}

Json rope_json(const RopeConfig& rope) {
  Json json{{"rope_type", kRopeScalingNames.at(static_cast<std::size_t>(rope.scaling))}};
  if (rope.scaling != RopeScaling::kNone) json["factor"] = rope.factor;
  if (rope.original_context > 0) json["original_max_position_embeddings"] = rope.original_context;
  if (rope.scaling == RopeScaling::kLlama3) {
    json.update(Json{{"low_freq_factor", rope.slow_turns}, {"high_freq_factor", rope.fast_turns}});
  } else if (rope.scaling == RopeScaling::kYarn) {
    json.update(Json{{"beta_slow", rope.slow_turns},
                     {"beta_fast", rope.fast_turns},
                     {"truncate", rope.truncate},
                     {"attention_factor", rope.attention_factor}});
  }
  return json;
}

Json llama_json(const Config& c) {
  constexpr std::array kClasses{"", "LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM",
                                "Qwen3ForCausalLM"};
  Json json{{"architectures", Json::array({kClasses.at(static_cast<std::size_t>(c.arch))})},
            {"hidden_act", "silu"},
            {"num_hidden_layers", c.layers},
            {"num_attention_heads", c.heads},
            {"num_key_value_heads", c.kv_heads},
            {"head_dim", c.head_size},
            {"hidden_size", c.channels},
            {"intermediate_size", c.mlp},
            {"max_position_embeddings", c.context},
            {"rms_norm_eps", c.norm_epsilon},
            // Both spellings are written, since a reader that knows one silently ignores the other.
            {"rope_theta", c.rope.theta},
            {"rope_scaling", c.rope.scaling == RopeScaling::kNone ? Json() : rope_json(c.rope)},
            {"rope_parameters", rope_json(c.rope)}};
  json["rope_parameters"]["rope_theta"] = c.rope.theta;
  if (c.arch == kLlama || c.arch == kQwen3) json["attention_bias"] = c.qkv_bias;
  if (c.arch == kLlama) json["mlp_bias"] = c.mlp_bias;
  if (c.arch != kLlama) json["sliding_window"] = c.window > 0 ? Json(c.window) : Json();
  if (c.arch == kQwen2 || c.arch == kQwen3) {
    json.update(Json{{"use_sliding_window", c.window > 0},
                     {"max_window_layers", c.window > 0 ? c.first_window_layer : c.layers},
                     {"layer_types", layer_types(c)}});
  }
  return json;
}

std::string_view name_of(HfDtype dtype) {
  return kTorchDtypeNames.at(static_cast<std::size_t>(dtype));
}

/// Transformers 5 reads the first of these fields, and earlier versions the second.
Json dtype_json(HfDtype dtype) {
  return {{"dtype", name_of(dtype)}, {"torch_dtype", name_of(dtype)}};
}

}  // namespace

HfConfig read_hf_config(const Path& file, Context context) {
  const MappedFile mapped(file);
  const std::string source = mapped.name();
  return read_json_object(mapped.text(), source, [&](const ParsedJson& json) {
    return HfConfig{config_from({json, source}, context), json.dump()};
  });
}

std::string with_config_dtype(const std::string& text, HfDtype dtype) {
  ParsedJson json = ParsedJson::parse(text);
  json.update(ParsedJson(dtype_json(dtype)));
  return json.dump();
}

HfDtype export_dtype(const std::string& text) {
  const ParsedJson json = text.empty() ? ParsedJson::object() : ParsedJson::parse(text);
  for (const char* field : {"dtype", "torch_dtype", kExportDtypeField}) {
    for (const HfDtype narrow : {HfDtype::kF16, HfDtype::kBf16}) {
      if (json.value(field, ParsedJson()) == std::string(name_of(narrow))) return narrow;
    }
  }
  return HfDtype::kF32;
}

Json hf_config_json(const Config& config, const std::string& before, std::optional<HfDtype> dtype) {
  Json json = before.empty() ? Json::object() : Json::parse(before);
  // Transformers would give a model that has never had dropout 0.1 of it.
  if (before.empty() && config.arch == kGpt2)
    json = {{"attn_pdrop", 0.0}, {"embd_pdrop", 0.0}, {"resid_pdrop", 0.0}};
  json["model_type"] = kArchitectureNames.at(static_cast<std::size_t>(config.arch));
  json.update(config.arch == kGpt2 ? gpt2_json(config) : llama_json(config));
  json.update(Json{{"vocab_size", config.vocab},
                   {"tie_word_embeddings", config.tied},
                   {"initializer_range", config.initial_deviation}});
  json.update(dtype_json(dtype.value_or(HfDtype::kF32)));
  json.erase(kExportDtypeField);
  if (const HfDtype exported = export_dtype(before); !dtype && exported != HfDtype::kF32)
    json[kExportDtypeField] = name_of(exported);
  return json;
}

}  // namespace kiln
