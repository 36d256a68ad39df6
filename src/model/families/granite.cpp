// Granite: Llama with constant factors on the embedding, the scores, the branches and the logits.
// Granite MoE has experts in the place of the MLP.

#include "model/families/experts_json.h"
#include "model/families/rope_json.h"

namespace kiln {
namespace {

Config read_config(const ConfigFields& f, const Family& family) {
  Config c = read_sizes(f, family, {});
  c.qkv_bias = c.proj_bias = f.flag("attention_bias", false);
  c.mlp_bias = f.flag("mlp_bias", false);
  c.rope = read_rope(f, c.context);
  c.embedding_scale = f.real("embedding_multiplier", 1);
  c.branch_scale = f.real("residual_multiplier", 1);
  c.logit_divisor = f.real("logits_scaling", 1);
  const double scale = f.real("attention_multiplier", 1);
  if (scale <= 0) f.refuse("attention_multiplier", "expected a number above 0");
  if (scale != c.layer(0).attention.scale) c.attention_scale = scale;
  require_layer_types(f, c);
  return c;
}

void write_config(const Config& c, Json& json) {
  write_sizes(c, json);
  write_rope(c.rope, json);
  json.update(Json{{"attention_bias", c.qkv_bias},
                   {"mlp_bias", c.mlp_bias},
                   {"embedding_multiplier", c.embedding_scale},
                   {"residual_multiplier", c.branch_scale},
                   {"logits_scaling", c.logit_divisor},
                   {"attention_multiplier", c.layer(0).attention.scale}});
}

Config read_moe_config(const ConfigFields& f, const Family& family) {
  Config c = read_config(f, family);
  c.mlp_bias = false;
  read_experts(f, kLocalExpertsField, 8, 2, c);
  return c;
}

void write_moe_config(const Config& c, Json& json) {
  write_config(c, json);
  json.erase("mlp_bias");
  write_experts(c, kLocalExpertsField, json);
}

void set_moe_defaults(Config& c) {
  set_usual_experts(c);
  c.mlp = usual_expert_width(c);
}

// llama.cpp too takes an attention scale of 0 for 1/√head_size.
constexpr std::array<GgufNumber, 4> kGgufNumbers{{
    {"embedding_scale", &Config::embedding_scale},
    {"residual_scale", &Config::branch_scale},
    {"logit_scale", &Config::logit_divisor},
    {"attention.scale", &Config::attention_scale},
}};

constexpr Family kFamily{.name = "granite",
                         .read = read_config,
                         .write = write_config,
                         .hf = {.model_class = "GraniteForCausalLM"},
                         .gguf = {.architecture = "granite",
                                  .interleaved_rope = true,
                                  .has_rope_divisors = true,
                                  .numbers = kGgufNumbers}};

constexpr std::array<TensorName, 3> kMoeNames{
    {{"router", "block_sparse_moe.router", "ffn_gate_inp"},
     {"experts_up", "block_sparse_moe.experts.gate_up_proj", "ffn_gate_up_exps"},
     {"experts_down", "block_sparse_moe.experts.down_proj", "ffn_down_exps"}}};
constexpr std::array<Renaming, 3> kMoeRenamings{{{"router.weight", "router.layer.weight"},
                                                 {"experts.gate_up_proj", "input_linear.weight"},
                                                 {"experts.down_proj", "output_linear.weight"}}};

constexpr Family kMoe{.name = "granitemoe",
                      .read = read_moe_config,
                      .write = write_moe_config,
                      .set_defaults = set_moe_defaults,
                      .hf = {.model_class = "GraniteMoeForCausalLM", .renamings = kMoeRenamings},
                      .gguf = {.architecture = "granitemoe",
                               .interleaved_rope = true,
                               .has_rope_divisors = true,
                               .numbers = kGgufNumbers},
                      .names = kMoeNames};

const Registration<const Family*> kFamilies([] { return std::vector{&kFamily, &kMoe}; });

}  // namespace
}  // namespace kiln
