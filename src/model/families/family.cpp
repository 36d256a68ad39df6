#include "model/families/family.h"

#include <algorithm>

#include "core/check.h"
#include "core/registry.h"

namespace kiln {
namespace {

constexpr std::array<TensorName, 38> kUsualNames{{
    {"wte", "embed_tokens", "token_embd"},
    {"norm1", "input_layernorm", "attn_norm"},
    {"qkv", "self_attn.qkv_proj", "attn_qkv"},
    {"q", "self_attn.q_proj", "attn_q"},
    {"k", "self_attn.k_proj", "attn_k"},
    {"v", "self_attn.v_proj", "attn_v"},
    {"q_norm", "self_attn.q_norm", "attn_q_norm"},
    {"k_norm", "self_attn.k_norm", "attn_k_norm"},
    {"proj", "self_attn.o_proj", "attn_output"},
    {"post_norm1", "post_attention_layernorm", "post_attention_norm"},
    {"norm2", "post_attention_layernorm", "ffn_norm"},
    {"gate", "mlp.gate_proj", "ffn_gate"},
    {"up", "mlp.up_proj", "ffn_up"},
    {"down", "mlp.down_proj", "ffn_down"},
    {"post_norm2", "post_feedforward_layernorm", "post_ffw_norm"},
    {"final_norm", "norm", "output_norm"},
    {"head", "lm_head", "output"},
    {"delta_qkv", "linear_attn.in_proj_qkv", "attn_qkv"},
    {"delta_z", "linear_attn.in_proj_z", "attn_gate"},
    {"delta_b", "linear_attn.in_proj_b", "ssm_beta"},
    {"delta_a", "linear_attn.in_proj_a", "ssm_alpha"},
    {"delta_conv", "linear_attn.conv1d", "ssm_conv1d"},
    {"a_log", "linear_attn.A_log", "ssm_a"},
    {"dt_bias", "linear_attn.dt_bias", "ssm_dt.bias"},
    {"delta_norm", "linear_attn.norm", "ssm_norm"},
    {"delta_out", "linear_attn.out_proj", "ssm_out"},
    {"layer_wte", "embed_tokens_per_layer", "per_layer_token_embd"},
    {"layer_proj", "per_layer_model_projection", "per_layer_model_proj"},
    {"layer_norm", "per_layer_projection_norm", "per_layer_proj_norm"},
    {"input_gate", "per_layer_input_gate", "inp_gate"},
    {"input_proj", "per_layer_projection", "proj"},
    {"post_norm3", "post_per_layer_input_norm", "post_norm"},
    {"scalar", "layer_scalar", "layer_output_scale.weight"},
    {"sinks", "self_attn.sinks", "attn_sinks.weight"},
    {"router", "mlp.gate", "ffn_gate_inp"},
    {"experts_up", "mlp.experts.gate_up_proj", "ffn_gate_up_exps"},
    {"experts_down", "mlp.experts.down_proj", "ffn_down_exps"},
    {"shared_gate", "mlp.shared_expert_gate", "ffn_gate_inp_shexp"},
}};

}  // namespace

TensorName Family::name_of(std::string_view part) const {
  for (const std::span<const TensorName> table :
       {names, std::span<const TensorName>(kUsualNames)}) {
    const auto found = std::ranges::find(table, part, &TensorName::part);
    if (found != table.end()) return *found;
  }
  fail("{} has no name for the part {}", name, part);
}

const std::vector<const Family*>& all_families() {
  static const std::vector<const Family*> all = [] {
    std::vector<const Family*> found;
    for (const std::vector<const Family*>& file : Registration<const Family*>::by_file())
      found.insert(found.end(), file.begin(), file.end());
    std::ranges::sort(found, {}, &Family::name);
    return found;
  }();
  return all;
}

std::vector<std::string_view> family_names() {
  std::vector<std::string_view> names(all_families().size());
  std::ranges::transform(all_families(), names.begin(), &Family::name);
  return names;
}

const Family* find_family(std::string_view name) {
  const auto found = std::ranges::find(all_families(), name, &Family::name);
  return found == all_families().end() ? nullptr : *found;
}

}  // namespace kiln
