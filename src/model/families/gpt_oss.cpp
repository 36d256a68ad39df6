// gpt-oss: experts with biases and a clamped activation, attention with sinks, and a window in
// every other layer.

#include "model/families/experts_json.h"
#include "model/families/rope_json.h"
#include "ops/expert_activation.h"

namespace kiln {
namespace {

constexpr int64_t kWindow = 128;
constexpr double kTheta = 150000;
constexpr double kLimit = 7;

/// Without a word on RoPE, Transformers takes the published models' YaRN.
ConfigFields with_usual_rope(const ConfigFields& given) {
  ParsedJson json = given.json();
  if (rope_parameters(given).json().empty())
    json["rope_parameters"] = {{"rope_type", "yarn"},
                               {"factor", 32},
                               {"truncate", false},
                               {"original_max_position_embeddings", 4096}};
  return {json, given.source()};
}

Config read_config(const ConfigFields& f, const Family& family) {
  Config c = read_sizes(f, family,
                        {.layers = 36,
                         .heads = 64,
                         .channels = 2880,
                         .context = 131072,
                         .vocab = 201088,
                         .kv_heads = 8,
                         .head_size = 64,
                         .mlp = 2880,
                         .norm_epsilon = 1e-5});
  c.qkv_bias = c.proj_bias = f.flag("attention_bias", true);
  c.rope = read_rope(with_usual_rope(f), c.context, kTheta);
  c.window = f.whole_or_null("sliding_window", kWindow);
  c.window_interval = interval_in(f, "layer_types", "full_attention", c.window_interval);
  require_layer_types(f, c);
  read_experts(f, kLocalExpertsField, 128, 4, c);
  if (static_cast<float>(f.real("swiglu_alpha", Glu::kSlope)) != Glu::kSlope)
    f.refuse("swiglu_alpha", "and kiln computes only 1.702");
  c.expert_limit = f.real("swiglu_limit", kLimit);
  if (c.expert_limit <= 0) f.refuse("swiglu_limit", "expected a number above 0");
  return c;
}

void write_config(const Config& c, Json& json) {
  write_sizes(c, json);
  write_rope(c.rope, json);
  write_experts(c, kLocalExpertsField, json);
  json.update(Json{{"attention_bias", c.qkv_bias},
                   {"sliding_window", c.window > 0 ? Json(c.window) : Json()},
                   {"layer_types", layer_types(c)},
                   {"swiglu_limit", c.expert_limit}});
}

void as_in_llama_cpp(Config& c) {
  c.mlp_bias = true;
  c.expert_limit = kLimit;
  c.window_rope_theta = 0;
}

void set_defaults(Config& c) {
  set_usual_experts(c);
  c.mlp = usual_expert_width(c);
  c.window = kWindow;
  c.rope.theta = kTheta;
  c.expert_limit = kLimit;
}

std::string_view unsupported_in_gguf(const Config& c) {
  if (!c.qkv_bias) return "no biases in attention";
  if (c.expert_limit != kLimit) return "a swiglu_limit other than 7";
  return c.window == 0 || c.window_interval != 2 ? "a window that is not in every other layer" : "";
}

constexpr std::array<TensorName, 2> kNames{
    {{"norm2", "post_attention_layernorm", "post_attention_norm"},
     {"router", "mlp.router", "ffn_gate_inp"}}};

constexpr Family kFamily{
    .name = "gpt_oss",
    .block = {.attention_sinks = true,
              .qkv_bias = true,
              .proj_bias = true,
              .mlp_bias = true,
              .window_interval = 2},
    .read = read_config,
    .write = write_config,
    .set_defaults = set_defaults,
    .hf = {.model_class = "GptOssForCausalLM", .experts = ExpertStorage::kTransposed},
    .gguf = {.architecture = "gpt-oss",
             .has_window = true,
             .rounds_yarn = true,
             .built_in = as_in_llama_cpp,
             .unsupported = unsupported_in_gguf},
    .names = kNames};

const Registration<const Family*> kFamilies([] { return std::vector{&kFamily}; });

}  // namespace
}  // namespace kiln
