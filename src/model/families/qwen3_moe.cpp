// Qwen3-MoE: Qwen3's attention, with experts in the place of the MLP in all layers or in some.

#include "model/families/experts_json.h"
#include "model/families/rope_json.h"

namespace kiln {
namespace {

constexpr const char* kDenseLayers = "mlp_only_layers";

Json first_layers(int64_t count) {
  Json layers = Json::array();
  for (int64_t layer = 0; layer < count; ++layer) layers.push_back(layer);
  return layers;
}

Config read_config(const ConfigFields& f, const Family& family) {
  Config c = read_sizes(f, family,
                        {.layers = 24,
                         .channels = 2048,
                         .context = 32768,
                         .vocab = 151936,
                         .kv_heads = 4,
                         .mlp = 6144});
  c.qkv_bias = c.proj_bias = f.flag("attention_bias", false);
  c.rope = read_rope(f, c.context);
  if (f.flag("use_sliding_window", false)) c.window = f.whole_or_null("sliding_window", 4096);
  read_experts(f, kExpertsField, 128, 8, c);
  c.expert_width = f.whole("moe_intermediate_size", 768);
  c.renormalise_gates = f.flag("norm_topk_prob", false);
  c.expert_interval = f.whole("decoder_sparse_step", 1);
  if (f.has(kDenseLayers)) {
    c.first_expert_layer = std::ssize(f.json()[kDenseLayers]);
    if (f.json()[kDenseLayers] != ParsedJson(first_layers(c.first_expert_layer)))
      f.refuse(kDenseLayers, "and kiln computes only a list of the first layers");
  }
  return c;
}

void write_config(const Config& c, Json& json) {
  write_sizes(c, json);
  write_rope(c.rope, json);
  write_experts(c, kExpertsField, json);
  json.update(Json{{"attention_bias", c.qkv_bias},
                   {"use_sliding_window", c.window > 0},
                   {"sliding_window", c.window > 0 ? Json(c.window) : Json()},
                   {"moe_intermediate_size", c.expert_width},
                   {"norm_topk_prob", c.renormalise_gates},
                   {"decoder_sparse_step", c.expert_interval},
                   {kDenseLayers, first_layers(c.first_expert_layer)}});
}

void set_defaults(Config& c) {
  set_usual_experts(c);
  c.expert_width = usual_expert_width(c);
}

std::string_view unsupported_in_gguf(const Config& c) {
  if (c.qkv_bias) return "biases";
  if (c.expert_interval > 1 || c.first_expert_layer > 0) return "layers that have no experts";
  return c.renormalise_gates ? "" : "norm_topk_prob false";
}

constexpr Family kFamily{
    .name = "qwen3_moe",
    .block = {.qk_norm = QkNormKind::kEachHead},
    .read = read_config,
    .write = write_config,
    .set_defaults = set_defaults,
    .hf = {.model_class = "Qwen3MoeForCausalLM", .experts = ExpertStorage::kSeparate},
    .gguf = {.architecture = "qwen3moe", .unsupported = unsupported_in_gguf}};

const Registration<const Family*> kFamilies([] { return std::vector{&kFamily}; });

}  // namespace
}  // namespace kiln
