// Gemma 4: what gemma.h lists, with unscaled scores and a norm on the values. The layers with no
// window have larger heads. The last layers may take keys and values from earlier ones, and each
// layer may have an embedding of its own, and experts beside its MLP.

#include <map>
#include "core/parse.h"
#include "model/families/gemma.h"

namespace kiln {
namespace {

constexpr const char* kPerLayer = "per_layer_config";
constexpr const char* kInputVocab = "vocab_size_per_layer_input";

constexpr const char* kHasExperts = "enable_moe_block";
constexpr std::array<std::pair<const char*, int64_t Config::*>, 3> kExpertSizes{
    {{"num_experts", &Config::experts},
     {"top_k_experts", &Config::active_experts},
     {"moe_intermediate_size", &Config::expert_width}}};

constexpr std::array<TensorName, 9> kNames{
    {gemma::kNames[0],
     {"router", "router.proj", "ffn_gate_inp"},
     {"router_norm", "router.scale", "ffn_gate_inp.scale"},
     {"expert_scales", "router.per_expert_scale", "ffn_down_exps.scale"},
     {"experts_up", "experts.gate_up_proj", "ffn_gate_up_exps"},
     {"experts_down", "experts.down_proj", "ffn_down_exps"},
     {"post_shared_norm", "post_feedforward_layernorm_1", "post_ffw_norm_1"},
     {"experts_norm", "pre_feedforward_layernorm_2", "pre_ffw_norm_2"},
     {"post_experts_norm", "post_feedforward_layernorm_2", "post_ffw_norm_2"}}};

RopeConfig usual_global_rope() {
  return {.theta = gemma::kGlobalTheta, .scaling = RopeScaling::kProportional, .fraction = 0.25};
}

/// Newer files list the layers whose sizes differ. Those must be the ones with no window, all
/// alike.
void read_per_layer_sizes(const ConfigFields& f, Config& c) {
  std::map<int64_t, std::pair<int64_t, int64_t>> listed;
  const ConfigFields all = f.object(kPerLayer);
  for (const auto& item : all.json().items()) {
    const ConfigFields own = all.object(item.key().c_str());
    const int64_t layer = parse_exactly<int64_t>(item.key()).value_or(-1);
    if (layer < 0 || layer >= c.layers ||
        own.json().size() != own.json().count("head_dim") + own.json().count("num_key_value_heads"))
      f.refuse(kPerLayer, "expected only head_dim and num_key_value_heads, by the layers' numbers");
    listed[layer] = {own.whole("head_dim", c.head_size),
                     own.whole("num_key_value_heads", c.kv_heads)};
  }
  const auto sizes_of = [&](int64_t layer) {
    return listed.contains(layer) ? listed[layer] : std::pair(c.head_size, c.kv_heads);
  };
  std::tie(c.global_head_size, c.global_kv_heads) = sizes_of(c.layers - 1);
  if (c.global_kv_heads == c.kv_heads) c.global_kv_heads = 0;
  for (int64_t layer = 0; layer < std::min(c.layers, Config::kMostLayers); ++layer) {
    const AttentionShape shape = c.layer(layer).attention.shape;
    if (sizes_of(layer) != std::pair(shape.head_size, shape.kv_heads))
      f.refuse(kPerLayer,
               "and kiln has one size for the layers with a window and one for the rest");
  }
}

/// Transformers takes the last layer as one with no window, whatever the list says.
ConfigFields with_usual_fields(const ConfigFields& given) {
  ParsedJson json = given.json();
  if (given.has("layer_types") && json["layer_types"].is_array() && !json["layer_types"].empty())
    json["layer_types"].back() = "full_attention";
  if (!given.has("rope_parameters"))
    json["rope_parameters"]["full_attention"] = rope_json(usual_global_rope());
  return {json, given.source()};
}

Config read_fields(const ConfigFields& given, const Family& family, int64_t usual_context,
                   int64_t usual_window) {
  const ConfigFields f = with_usual_fields(given);
  Config c = gemma::read_shared_fields(f, family,
                                       {.layers = 30,
                                        .heads = 8,
                                        .channels = 2304,
                                        .context = usual_context,
                                        .vocab = 262144,
                                        .kv_heads = 4,
                                        .head_size = 256,
                                        .mlp = 9216,
                                        .tied = true},
                                       usual_window);
  // A model of less than one interval keeps the interval that it names.
  if (const int64_t named = f.whole("sliding_window_pattern", gemma::kWindowInterval);
      f.has("layer_types") && c.window_interval == c.layers)
    c.window_interval = std::max(named, c.layers);
  if (!f.has("layer_types")) c.window_interval = gemma::kWindowInterval;
  f.require("use_bidirectional_attention", {"vision"});

  c.attention_scale = 1;
  c.keys_as_values = f.flag("attention_k_eq_v", false);
  c.global_head_size = f.whole("global_head_dim", 512);
  c.global_kv_heads = c.keys_as_values ? f.whole("num_global_key_value_heads", 0) : 0;
  c.shared_kv_layers = f.whole("num_kv_shared_layers", 0, 0);
  c.double_shared_mlp = f.flag("use_double_wide_mlp", false);
  require_layer_types(f, c);
  if (f.json().contains(kPerLayer)) read_per_layer_sizes(f, c);
  return c;
}

Config read_config(const ConfigFields& f, const Family& family) {
  Config c = read_fields(f, family, 131072, 512);
  c.layer_input_size = f.whole("hidden_size_per_layer_input", 256, 0);
  if (c.layer_input_size > 0 && f.whole(kInputVocab, 262144) != c.vocab)
    f.refuse(kInputVocab, "and kiln needs it to equal vocab_size");
  if (!f.flag(kHasExperts, false)) return c;
  for (const auto& [field, member] : kExpertSizes) {
    if (!f.has(field)) f.refuse(field, "and enable_moe_block needs it");
    c.*member = f.whole(field, 0);
  }
  return c;
}

Config read_unified_config(const ConfigFields& f, const Family& family) {
  f.require(kHasExperts, {false});
  return read_fields(f, family, 262144, 1024);
}

void write_unified_config(const Config& c, Json& json) {
  gemma::write_shared_fields(c, json);
  // All releases of Transformers read the two global sizes, and only newer ones the list.
  for (const char* other_spelling : {kPerLayer, "rope_scaling"}) json.erase(other_spelling);
  json.update(
      Json{{"attention_k_eq_v", c.keys_as_values},
           {"global_head_dim", c.layer(c.layers - 1).attention.shape.head_size},
           {"num_global_key_value_heads", c.global_kv_heads > 0 ? Json(c.global_kv_heads) : Json()},
           {"num_kv_shared_layers", c.shared_kv_layers},
           {"use_double_wide_mlp", c.double_shared_mlp}});
}

void write_config(const Config& c, Json& json) {
  write_unified_config(c, json);
  json["hidden_size_per_layer_input"] = c.layer_input_size;
  json[kInputVocab] = c.vocab;
  json[kHasExperts] = c.experts > 0;
  for (const auto& [field, member] : kExpertSizes)
    json[field] = c.*member > 0 ? Json(c.*member) : Json();
}

void as_in_llama_cpp(Config& c) {
  gemma::scale_embedding(c);
  c.attention_scale = 1;
}

void set_defaults(Config& c) {
  gemma::set_shared_defaults(c, 512);
  c.attention_scale = 1;
  c.rope = usual_global_rope();
  c.global_head_size = 2 * c.head_size;
}

std::string_view unsupported_in_gguf(const Config& c) {
  // llama.cpp takes the last unshared layer as the global one that lends, and the one before it as
  // the local one.
  const int64_t first_shared = c.layers - c.shared_kv_layers;
  for (int64_t layer = first_shared; layer < c.layers; ++layer) {
    const AttentionSpec spec = c.layer(layer).attention;
    if (spec.kv_layer != first_shared - (spec.shape.window > 0 ? 2 : 1))
      return "shared keys and values that do not start after a layer with no window";
  }
  if (c.rope.scaling != RopeScaling::kNone && c.rope.scaling != RopeScaling::kProportional)
    return "this scaling of RoPE";
  return gemma::unsupported_in_either_gguf(c);
}

constexpr Family kFamily{.name = "gemma4",
                         .block = {.activation = Activation::kGeglu,
                                   .norm_place = NormPlace::kAround,
                                   .qk_norm = QkNormKind::kEachHead,
                                   .normed_values = true,
                                   .last_layer_global = true,
                                   .layer_scalar = true,
                                   .shared_mlp = SharedMlp::kNormed,
                                   .window_interval = gemma::kWindowInterval},
                         .read = read_config,
                         .write = write_config,
                         .set_defaults = set_defaults,
                         .hf = {.model_class = "Gemma4ForCausalLM",
                                .multimodal_class = "Gemma4ForConditionalGeneration"},
                         .gguf = {.architecture = "gemma4",
                                  .has_window = true,
                                  .has_rope_divisors = true,
                                  .has_window_pattern = true,
                                  .has_gemma4_tokenizer = true,
                                  .fuses_experts = true,
                                  .numbers = gemma::kGgufNumbers,
                                  .built_in = as_in_llama_cpp,
                                  .unsupported = unsupported_in_gguf},
                         .names = kNames};

/// The 12B model, which has no embeddings for its layers.
constexpr Family kUnified{.name = "gemma4_unified",
                          .block = kFamily.block,
                          .read = read_unified_config,
                          .write = write_unified_config,
                          .set_defaults = set_defaults,
                          .hf = {.model_class = "Gemma4UnifiedForCausalLM",
                                 .multimodal_class = "Gemma4UnifiedForConditionalGeneration"},
                          .gguf = kFamily.gguf,
                          .names = gemma::kNames};

const Registration<const Family*> kFamilies([] { return std::vector{&kFamily, &kUnified}; });

}  // namespace
}  // namespace kiln
