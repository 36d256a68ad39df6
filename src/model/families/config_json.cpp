#include "model/families/config_json.h"

#include <algorithm>

namespace kiln {

namespace {

constexpr const char* kTied = "tie_word_embeddings";

std::string text_type_of(const Family& family) {
  return std::string(family.name) + (family.hf.multimodal_class.empty() ? "" : "_text");
}

const Family& family_named_in(const ConfigFields& fields) {
  // GPT-2's oldest files name no type. Any other JSON file would read as GPT-2 with its defaults.
  if (!fields.has("model_type") && !fields.has("n_embd"))
    fields.refuse("model_type", "so this is no model's config");
  if (!fields.has("model_type")) return kGpt2Family;
  for (const Family* family : all_families()) {
    if (fields.json()["model_type"] == text_type_of(*family)) return *family;
  }
  return *all_families()[fields.choice("model_type", family_names())];
}

void refuse_altered_weights(const ConfigFields& fields) {
  // The tensors themselves tell how they are stored, and are widened as they are read.
  if (const ParsedJson method =
          fields.object(kQuantization).json().value("quant_method", ParsedJson());
      fields.has(kQuantization) && method != "fp8" && method != "mxfp4")
    fields.refuse(kQuantization, "and kiln reads only plain weights, block-scaled FP8 and MXFP4");
  if (fields.has("pruned_heads") && !fields.json()["pruned_heads"].empty())
    fields.refuse("pruned_heads", "and kiln computes all heads");
}

Config read_text_model(const ConfigFields& fields, const Family& family) {
  refuse_altered_weights(fields);
  fields.require("is_causal", {true});
  Config config = family.read(fields, family);
  if (config.global_head_size == 0 && fields.has("per_layer_config") &&
      !fields.json()["per_layer_config"].empty())
    fields.refuse("per_layer_config", "and this family's layers all have the same sizes");
  if (const double range = fields.real("initializer_range", 0); range > 0)
    config.initial_deviation = range;
  return config;
}

void write_text_model(const Config& config, Json& json) {
  const bool is_new = json.empty();
  json["model_type"] = text_type_of(*config.family);
  json.erase(kQuantization);
  // Some families' default for this lies beyond a small vocabulary, which Transformers refuses.
  if (is_new) json["pad_token_id"] = nullptr;
  json["vocab_size"] = config.vocab;
  json[kTied] = config.tied;
  json["initializer_range"] = config.initial_deviation;
  config.family->write(config, json);
}

}  // namespace

Config config_from_json(const ConfigFields& fields) {
  const Family& family = family_named_in(fields);
  if (family.hf.multimodal_class.empty() || fields.json()["model_type"] == text_type_of(family))
    return read_text_model(fields, family);
  refuse_altered_weights(fields);
  if (fields.has("auto_map"))
    fields.refuse("auto_map", "and kiln runs no code that comes with a model");
  Config config = read_text_model(fields.object(kTextConfig), family);
  config.multimodal = true;
  // The head belongs to the whole model. Where that is silent, Transformers ties it if the text
  // model's is, or if the family usually does.
  config.tied = fields.flag(
      kTied, config.tied || family.read({ParsedJson::object(), fields.source()}, family).tied);
  return config;
}

void write_config_json(const Config& config, Json& json) {
  const HfLayout& layout = config.family->hf;
  write_text_model(config, config.multimodal ? json[kTextConfig] : json);
  json.erase(kQuantization);
  json.erase("auto_map");  // The code that it names is not saved with the model.
  json["architectures"] =
      Json::array({config.multimodal ? layout.multimodal_class : layout.model_class});
  if (config.multimodal)
    json.update(Json{{"model_type", config.family->name}, {kTied, config.tied}});
}

Config read_sizes(const ConfigFields& f, const Family& family, const UsualSizes& usual) {
  if (family.block.activation == Activation::kGeglu) {
    f.require("hidden_activation", {"gelu_pytorch_tanh", "gelu_new"});
  } else {
    f.require("hidden_act", {"silu", "swish"});
  }
  f.require("rope_interleaved", {false});
  const ParsedJson own_code =
      f.object("auto_map").json().value("AutoModelForCausalLM", ParsedJson());
  if (f.has("auto_map") && (usual.known_code.empty() || own_code != std::string(usual.known_code)))
    f.refuse("auto_map", "and kiln runs no code that comes with a model");
  Config c{
      f.whole("num_hidden_layers", usual.layers), f.whole("num_attention_heads", usual.heads),
      f.whole("hidden_size", usual.channels),     f.whole("max_position_embeddings", usual.context),
      f.whole("vocab_size", usual.vocab),         &family};
  if (const int64_t kv_heads = f.whole_or_null("num_key_value_heads", usual.kv_heads); kv_heads > 0)
    c.kv_heads = kv_heads;
  c.head_size = f.whole("head_dim", usual.head_size > 0 ? usual.head_size : c.head_size);
  c.mlp = f.whole("intermediate_size", usual.mlp);
  c.norm_epsilon = f.real("rms_norm_eps", usual.norm_epsilon);
  c.tied = f.flag(kTied, usual.tied);
  return c;
}

void write_sizes(const Config& c, Json& json) {
  if (c.family->block.activation == Activation::kGeglu) {
    json["hidden_activation"] = "gelu_pytorch_tanh";
  } else {
    json["hidden_act"] = "silu";
  }
  json.update(Json{{"num_hidden_layers", c.layers},
                   {"num_attention_heads", c.heads},
                   {"num_key_value_heads", c.kv_heads},
                   {"head_dim", c.head_size},
                   {"hidden_size", c.channels},
                   {"intermediate_size", c.mlp},
                   {"max_position_embeddings", c.context},
                   {"rms_norm_eps", c.norm_epsilon}});
}

void require_heads_divide_channels(const ConfigFields& f, const Config& c) {
  if (c.channels % c.heads != 0)
    reject("{}: {} heads do not divide {} channels", f.source(), c.heads, c.channels);
}

Json layer_types(const Config& c) {
  Json types = Json::array();
  for (int64_t layer = 0; layer < c.layers; ++layer) {
    const LayerSpec spec = c.layer(layer);
    const char* of_attention =
        spec.attention.shape.window > 0 ? "sliding_attention" : "full_attention";
    types.push_back(spec.delta ? "linear_attention" : of_attention);
  }
  return types;
}

void require_layer_types(const ConfigFields& f, const Config& c) {
  if (f.has("layer_types") && c.layers <= Config::kMostLayers &&
      f.json()["layer_types"] != ParsedJson(layer_types(c)))
    f.refuse("layer_types", "which is no pattern of layers that kiln computes for this family");
}

int64_t interval_in(const ConfigFields& f, const char* list, const ParsedJson& value,
                    int64_t usual) {
  if (!f.has(list)) return usual;
  const ParsedJson& values = f.json()[list];
  if (!values.is_array()) f.refuse(list, "expected a list");
  const auto found = std::find(values.begin(), values.end(), value);
  if (found != values.end()) return found - values.begin() + 1;
  return std::ssize(values) < usual ? usual : 0;
}

void read_qwen_window(const ConfigFields& f, Config& c) {
  if (f.flag("use_sliding_window", false)) c.window = f.whole_or_null("sliding_window", 4096);
  if (c.window > 0) {
    const ParsedJson types = f.json().value("layer_types", ParsedJson());
    c.first_window_layer = types.is_array()
                               ? std::count(types.begin(), types.end(), "full_attention")
                               : f.whole("max_window_layers", 28, 0);
    if (c.first_window_layer >= c.layers) c.window = c.first_window_layer = 0;
  }
  require_layer_types(f, c);
}

void write_qwen_window(const Config& c, Json& json) {
  json.update(Json{{"sliding_window", c.window > 0 ? Json(c.window) : Json()},
                   {"use_sliding_window", c.window > 0},
                   {"max_window_layers", c.window > 0 ? c.first_window_layer : c.layers},
                   {"layer_types", layer_types(c)}});
}

}  // namespace kiln
