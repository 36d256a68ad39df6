// Qwen3.5, 3.6 and 3.8: three layers in four have Gated DeltaNet. The fourth has attention with a
// gate on its output, and RoPE on a quarter of each head. Norms multiply by 1 + weight.
// Their mixtures of experts keep the MLP as a shared expert.

#include "model/families/experts_json.h"
#include "model/families/rope_json.h"

namespace kiln {
namespace {

constexpr int64_t kAttentionInterval = 4;
constexpr double kRopeFraction = 0.25;
constexpr const char* kInterval = "full_attention_interval";

constexpr const char* kSharedWidth = "shared_expert_intermediate_size";
constexpr UsualSizes kUsualSizes{
    .heads = 16, .context = 32768, .vocab = 248320, .kv_heads = 4, .head_size = 256, .mlp = 12288};

Config read_fields(const ConfigFields& f, const Family& family, const UsualSizes& usual) {
  Config c = read_sizes(f, family, usual);
  c.qkv_bias = c.proj_bias = f.flag("attention_bias", false);
  // Text has the same position on all three axes of `mrope_section`, which therefore changes
  // nothing.
  c.rope = read_partial_rope(f, c.context, kRopeFraction);
  f.require("linear_conv_kernel_dim", {DeltaShape::kTaps});
  c.delta = {f.whole("linear_num_key_heads", 16), f.whole("linear_num_value_heads", 32),
             f.whole("linear_key_head_dim", 128), f.whole("linear_value_head_dim", 128)};
  c.attention_interval =
      interval_in(f, "layer_types", "full_attention", f.whole(kInterval, kAttentionInterval));
  require_layer_types(f, c);
  return c;
}

Config read_config(const ConfigFields& f, const Family& family) {
  return read_fields(f, family, kUsualSizes);
}

Config read_moe_config(const ConfigFields& f, const Family& family) {
  UsualSizes usual = kUsualSizes;
  usual.layers = 40;
  usual.channels = 2048;
  usual.kv_heads = 2;
  Config c = read_fields(f, family, usual);
  c.mlp = f.whole(kSharedWidth, 512);
  c.expert_width = f.whole("moe_intermediate_size", 512);
  read_experts(f, kExpertsField, 256, 8, c);
  return c;
}

void write_config(const Config& c, Json& json) {
  write_sizes(c, json);
  Json rope = rope_json(c.rope);
  rope["partial_rotary_factor"] = c.rope.fraction;
  const ParsedJson given = rope_parameters({ParsedJson(json), ""}).json();
  for (const char* of_images : {"mrope_section", "mrope_interleaved"}) {
    if (given.contains(of_images)) rope[of_images] = given[of_images];
  }
  json.erase("rope_scaling");
  json.update(Json{{"rope_parameters", rope},
                   {"partial_rotary_factor", c.rope.fraction},
                   {"attention_bias", c.qkv_bias},
                   {"linear_conv_kernel_dim", DeltaShape::kTaps},
                   {"linear_num_key_heads", c.delta.key_heads},
                   {"linear_num_value_heads", c.delta.value_heads},
                   {"linear_key_head_dim", c.delta.key_size},
                   {"linear_value_head_dim", c.delta.value_size},
                   {"layer_types", layer_types(c)}});
  if (c.attention_interval > 0) json[kInterval] = c.attention_interval;
}

void write_moe_config(const Config& c, Json& json) {
  write_config(c, json);
  write_experts(c, kExpertsField, json);
  json.erase("intermediate_size");
  json.update(Json{{kSharedWidth, c.mlp}, {"moe_intermediate_size", c.expert_width}});
}

void set_defaults(Config& c) {
  const int64_t size = std::min(c.head_size, DeltaShape::kLargestHead);
  c.attention_interval = kAttentionInterval;
  c.delta = {c.heads, c.heads, size, size};
  c.rope.fraction = kRopeFraction;
}

void set_moe_defaults(Config& c) {
  set_defaults(c);
  set_usual_experts(c);
  c.mlp = c.expert_width = usual_expert_width(c);
}

std::string_view unsupported_in_gguf(const Config& c) {
  if (c.qkv_bias) return "biases";
  if (c.attention_interval == 0 || c.attention_interval > c.layers) return "no layer of attention";
  return c.delta.key_size != c.delta.value_size ? "DeltaNet's keys and values in different sizes"
                                                : "";
}

constexpr std::array<TensorName, 1> kNames{
    {{"norm2", "post_attention_layernorm", "post_attention_norm"}}};

constexpr Family kFamily{
    .name = "qwen3_5",
    .block = {.qk_norm = QkNormKind::kEachHead, .offset_norms = true, .gated_attention = true},
    .read = read_config,
    .write = write_config,
    .set_defaults = set_defaults,
    .hf = {.model_class = "Qwen3_5ForCausalLM",
           .multimodal_class = "Qwen3_5ForConditionalGeneration"},
    .gguf = {.architecture = "qwen35", .unsupported = unsupported_in_gguf},
    .names = kNames};

constexpr std::array<TensorName, 4> kMoeNames{
    {kNames[0],
     {"gate", "mlp.shared_expert.gate_proj", "ffn_gate_shexp"},
     {"up", "mlp.shared_expert.up_proj", "ffn_up_shexp"},
     {"down", "mlp.shared_expert.down_proj", "ffn_down_shexp"}}};

constexpr Family kMoe{.name = "qwen3_5_moe",
                      .block = {.qk_norm = QkNormKind::kEachHead,
                                .offset_norms = true,
                                .gated_attention = true,
                                .shared_mlp = SharedMlp::kGated},
                      .read = read_moe_config,
                      .write = write_moe_config,
                      .set_defaults = set_moe_defaults,
                      .hf = {.model_class = "Qwen3_5MoeForCausalLM",
                             .multimodal_class = "Qwen3_5MoeForConditionalGeneration",
                             .experts = ExpertStorage::kSeparate},
                      .gguf = {.architecture = "qwen35moe", .unsupported = unsupported_in_gguf},
                      .names = kMoeNames};

const Registration<const Family*> kFamilies([] { return std::vector{&kFamily, &kMoe}; });

}  // namespace
}  // namespace kiln
