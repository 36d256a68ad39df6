// What follows from a Config: each layer's spec, and the counts of parameters and of FLOPs.

#include <algorithm>
#include <cmath>
#include "model/parameter_table.h"

namespace kiln {
namespace {

bool ends_interval(int64_t index, int64_t interval) {
  return interval > 0 && (index + 1) % interval == 0;
}

bool has_window(const Config& c, int64_t index) {
  const bool is_last = c.family->block.last_layer_global && index + 1 == c.layers;
  return c.window > 0 && index >= c.first_window_layer &&
         !ends_interval(index, c.window_interval) && !is_last;
}

/// The last layer that has keys and values of its own and is of the same kind as `index`, or -1.
int64_t lender_for(const Config& c, int64_t index) {
  int64_t lender = c.layers - c.shared_kv_layers - 1;
  while (lender >= 0 && has_window(c, lender) != has_window(c, index)) --lender;
  return lender;
}

AttentionSpec attention_of(const Config& c, int64_t index, bool shares) {
  const BlockStyle& style = c.family->block;
  const bool is_local = has_window(c, index);
  AttentionShape shape{c.heads, c.kv_heads, c.head_size, is_local ? c.window : 0};
  if (!is_local && c.global_kv_heads > 0) shape.kv_heads = c.global_kv_heads;
  if (!is_local && c.global_head_size > 0) shape.head_size = c.global_head_size;
  std::optional<RopeConfig> rope;
  if (!style.learned_positions && !ends_interval(index, c.no_rope_interval))
    rope = is_local && c.window_rope_theta > 0 ? RopeConfig{c.window_rope_theta} : c.rope;
  return {.shape = shape,
          .rope = rope,
          .scale = c.attention_scale > 0 ? c.attention_scale
                                         : 1 / std::sqrt(static_cast<double>(shape.head_size)),
          .qk_norm = style.qk_norm,
          .fused_qkv = style.fused_qkv,
          .qkv_bias = c.qkv_bias,
          .proj_bias = c.proj_bias,
          .layout = {.gated = style.gated_attention,
                     .normed_values = style.normed_values && !shares,
                     .keys_as_values = c.keys_as_values && !is_local && !shares,
                     .shared_kv = shares},
          .kv_layer = shares ? lender_for(c, index) : index,
          .lends_kv = c.shared_kv_layers > 0 && lender_for(c, index) == index,
          .has_sinks = style.attention_sinks};
}

std::optional<ExpertsSpec> experts_of(const Config& c, int64_t index) {
  if (c.experts == 0 || index < c.first_expert_layer || !ends_interval(index, c.expert_interval))
    return std::nullopt;
  return ExpertsSpec{c.experts,
                     c.active_experts,
                     c.expert_width > 0 ? c.expert_width : c.mlp,
                     c.renormalise_gates,
                     c.expert_limit,
                     c.mlp_bias,
                     c.family->block.shared_mlp};
}

template <class Counts>
int64_t count_parameters(const Config& config, const Counts& counts) {
  int64_t count = 0;
  for (const Parameter& parameter : ParameterTable(config).parameters)
    count += parameter.role != Role::kConstant && counts(parameter) ? parameter.shape.size() : 0;
  return count;
}

/// Whether a parameter is a table of tokens that takes part in no matmul.
bool is_only_looked_up(const Parameter& parameter, const Config& config) {
  return parameter.module == "layer_wte" || (parameter.module == "wte" && !config.tied);
}

}  // namespace

LayerSpec Config::layer(int64_t index) const {
  const BlockStyle& style = family->block;
  const bool shares = index >= layers - shared_kv_layers;
  const bool attends = ends_interval(index, attention_interval);
  return {.attention = attends ? attention_of(*this, index, shares) : AttentionSpec(),
          .delta = attends ? std::nullopt : std::optional(delta),
          .mlp = {shares && double_shared_mlp ? 2 * mlp : mlp, style.activation,
                  style.fused_gate_up, mlp_bias},
          .experts = experts_of(*this, index),
          .norm_place = style.norm_place,
          .input_size = layer_input_size,
          .has_scalar = style.layer_scalar};
}

int64_t Config::cached_per_token() const {
  int64_t count = 0;
  for (int64_t index = 0; index < layers; ++index) {
    const AttentionSpec attention = layer(index).attention;
    if (!attention.layout.shared_kv) count += 2 * attention.shape.kv_width();
  }
  return count;
}

int64_t Config::parameter_count() const { return count_parameters(*this, all_trainable); }

int64_t Config::trainable_count() const {
  return count_parameters(*this, [](const Parameter& parameter) { return parameter.trainable; });
}

int64_t Config::lookup_count() const {
  return count_parameters(*this, [this](const Parameter& parameter) {
    return parameter.module == "wpe" || is_only_looked_up(parameter, *this);
  });
}

double Config::idle_count(int64_t tokens) const {
  if (experts == 0) return 0;
  const int64_t all =
      count_parameters(*this, [](const Parameter& parameter) { return parameter.experts > 0; });
  return static_cast<double>(all) *
         std::pow(1 - static_cast<double>(active_experts) / static_cast<double>(experts), tokens);
}

double Config::training_flops_per_token(int64_t seq) const {
  // GPT-2's position embedding is counted, as llm.c counts it, so that the figures compare.
  int64_t products = 0;
  int64_t frozen = 0;
  for (const Parameter& parameter : ParameterTable(*this).parameters) {
    if (parameter.role == Role::kConstant || is_only_looked_up(parameter, *this)) continue;
    const int64_t used = parameter.experts > 0 ? parameter.shape.size() / experts * active_experts
                                               : parameter.shape.size();
    products += used;
    frozen += parameter.trainable ? 0 : used;
  }
  for (int64_t index = 0; index < layers; ++index) {
    const LayerSpec spec = layer(index);
    // The delta rule reads its state twice and writes it once.
    if (spec.delta) products += 3 * spec.delta->value_width() * spec.delta->key_size;
    // A query meets seq/2 keys on average, in two matmuls. A window cuts off the farthest.
    const AttentionShape& shape = spec.attention.shape;
    const int64_t beyond = shape.window > 0 ? std::max<int64_t>(seq - shape.window, 0) : 0;
    products += shape.query_width() * (seq - beyond * beyond / seq);
  }

  return 6 * static_cast<double>(products) - 2 * static_cast<double>(frozen);
}

}  // namespace kiln
