#include "model/parameter_table.h"

#include <algorithm>

#include "core/check.h"
#include "ops/adamw.h"

namespace kiln {
namespace {

/// Whether `next` is a further part of the same tensor in memory.
bool continues(const Parameter& before, const Parameter& next) {
  return before.layer == next.layer && before.module == next.module && before.role == next.role;
}

class ParameterList {
 public:
  explicit ParameterList(const Config& config) : c_(config) {}

  std::vector<Parameter> list() {
    add("wte", "wte", Role::kEmbedding, {c_.vocab, c_.channels}).stored_rows = c_.padded_vocab();
    if (c_.learned_positions()) add("wpe", "wpe", Role::kEmbedding, {c_.context, c_.channels});
    if (c_.layer_input_size > 0) add_layer_embeddings();
    const Span layers = c_.present_layers();
    for (layer_ = layers.first; layer_ < layers.end(); ++layer_) add_block(c_.layer(layer_));
    layer_ = kNoLayer;
    add_norm("final_norm", c_.channels);
    if (!c_.tied)
      add("head", "head", Role::kHead, {c_.vocab, c_.channels}).stored_rows = c_.padded_vocab();
    if (c_.lora) add_adapters();
    layer_ = kNoLayer;
    if (c_.lora.token_rows) add_token_rows("wte", Role::kEmbedding);
    if (c_.lora.token_rows && !c_.tied) add_token_rows("head", Role::kHead);
    return std::move(parameters_);
  }

 private:
  using Parts = std::vector<std::pair<const char*, int64_t>>;  ///< Names and outputs.

  void add_layer_embeddings() {
    const int64_t width = c_.layers * c_.layer_input_size;
    add("layer_wte", "layer_wte", Role::kEmbedding, {c_.vocab, width});
    add("layer_proj", "layer_proj", Role::kEmbedding, {width, c_.channels});
    add_norm("layer_norm", c_.layer_input_size);
  }

  void add_block(const LayerSpec& spec) {
    const bool norms_precede = spec.norm_place != NormPlace::kAfter;
    const bool norms_follow = spec.norm_place != NormPlace::kBefore;
    if (norms_precede) add_norm("norm1", c_.channels);
    spec.delta ? add_delta_net(*spec.delta) : add_attention(spec.attention);
    if (norms_follow) add_norm("post_norm1", c_.channels);
    if (norms_precede) add_norm("norm2", c_.channels);
    if (!spec.experts || spec.experts->shared != SharedMlp::kNone) add_mlp(spec.mlp);
    if (spec.experts) add_experts(*spec.experts);
    if (norms_follow) add_norm("post_norm2", c_.channels);
    if (spec.input_size > 0) {
      add("input_gate", "input_gate", Role::kMatrix, {spec.input_size, c_.channels});
      add("input_proj", "input_proj", Role::kResidualMatrix, {c_.channels, spec.input_size});
      add_norm("post_norm3", c_.channels);
    }
    if (spec.has_scalar) add("scalar", "scalar", Role::kConstant, {1});
  }

  void add_attention(const AttentionSpec& spec) {
    const AttentionShape& s = spec.shape;
    const QkvLayout& layout = spec.layout;
    // Muon and LoRA must see the matrices as the family has them: as one, or as three.
    Parts qkv{{"q", layout.query_width(s)}};
    if (!layout.shared_kv) qkv.emplace_back("k", s.kv_width());
    if (!layout.shared_kv && !layout.keys_as_values) qkv.emplace_back("v", s.kv_width());
    if (spec.fused_qkv) qkv = {{"qkv", s.qkv_width()}};
    add_linear("qkv", qkv, c_.channels, Role::kMatrix, spec.qkv_bias);
    if (spec.qk_norm != QkNormKind::kNone) {
      const bool spans_heads = spec.qk_norm == QkNormKind::kAllHeads;
      add_norm("q_norm", spans_heads ? s.query_width() : s.head_size);
      if (!layout.shared_kv) add_norm("k_norm", spans_heads ? s.kv_width() : s.head_size);
    }
    if (spec.has_sinks) add("sinks", "sinks", Role::kSink, {s.heads});
    add_linear("proj", {{"proj", c_.channels}}, s.query_width(), Role::kResidualMatrix,
               spec.proj_bias);
  }

  void add_delta_net(const DeltaShape& s) {
    const Parts parts{{"delta_qkv", s.qkv_width()},
                      {"delta_z", s.value_width()},
                      {"delta_b", s.value_heads},
                      {"delta_a", s.value_heads}};
    add_linear("delta_in", parts, c_.channels, Role::kMatrix, false);
    add("delta_conv", "delta_conv", Role::kConvolution, {s.qkv_width(), DeltaShape::kTaps});
    add("a_log", "a_log", Role::kDecayRate, {s.value_heads});
    add("dt_bias", "dt_bias", Role::kDecayBias, {s.value_heads});
    add("delta_norm", "delta_norm", Role::kNormScale, {s.value_size});
    add("delta_out", "delta_out", Role::kResidualMatrix, {c_.channels, s.value_width()});
  }

  void add_mlp(const MlpSpec& spec) {
    Parts up{{"up", spec.width}};
    if (is_gated(spec.activation))
      up = spec.fused_gate_up ? Parts{{"up", 2 * spec.width}}
                              : Parts{{"gate", spec.width}, {"up", spec.width}};
    add_linear("up", up, c_.channels, Role::kMatrix, spec.bias);
    add_linear("down", {{"down", c_.channels}}, spec.width, Role::kResidualMatrix, spec.bias);
  }

  void add_experts(const ExpertsSpec& spec) {
    add_linear("router", {{"router", spec.count}}, c_.channels, Role::kRouter, spec.bias);
    const auto add_stack = [&](const char* module, Role role, int64_t outputs, int64_t inputs) {
      add(module, module, role, {spec.count * outputs, inputs}).experts = spec.count;
      if (spec.bias) add(module, module, Role::kBias, {spec.count, outputs}).experts = spec.count;
    };
    add_stack("experts_up", Role::kMatrix, 2 * spec.width, c_.channels);
    add_stack("experts_down", Role::kResidualMatrix, c_.channels, spec.width);
    if (spec.shared == SharedMlp::kGated)
      add("shared_gate", "shared_gate", Role::kRouter, {1, c_.channels});
    if (spec.shared != SharedMlp::kNormed) return;
    add("router_norm", "router_norm", Role::kBareScale, {c_.channels});
    add("expert_scales", "expert_scales", Role::kBareScale, {spec.count});
    for (const char* norm : {"post_shared_norm", "experts_norm", "post_experts_norm"})
      add_norm(norm, c_.channels);
  }

  /// A module's A matrices lie side by side, and then its B matrices.
  void add_adapters() {
    std::vector<Parameter> adapted;
    std::ranges::copy_if(parameters_, std::back_inserter(adapted), [&](const Parameter& matrix) {
      return matrix.is_block_matrix() && (c_.lora.targets & lora_bit(matrix.part)) != 0;
    });
    for (auto first = adapted.begin(), end = first; first != adapted.end(); first = end) {
      end = std::find_if_not(first, adapted.end(),
                             [&](const Parameter& next) { return continues(*first, next); });
      layer_ = first->layer;
      for (auto p = first; p != end; ++p)
        add(p->module, p->part, Role::kLoraA,
            {std::max<int64_t>(p->experts, 1) * c_.lora.rank, p->shape[1]})
            .experts = p->experts;
      for (auto p = first; p != end; ++p)
        add(p->module, p->part, Role::kLoraB, {p->shape[0], c_.lora.rank}).experts = p->experts;
    }
  }

  void add_token_rows(const std::string& table, Role role) {
    const TokenRows& tokens = c_.lora.token_rows;
    Parameter& rows = add(table + "_rows", table, role, {tokens.size(), c_.channels});
    rows.stored_rows = tokens.padded_size();
    rows.is_token_rows = true;
  }

  void add_norm(const char* module, int64_t size) {
    add(module, module, c_.family->block.offset_norms ? Role::kNormOffset : Role::kNormScale,
        {size});
    if (!c_.family->block.rms_norm) add(module, module, Role::kNormBias, {size});
  }

  void add_linear(const char* module, const Parts& parts, int64_t inputs, Role role,
                  bool has_bias) {
    for (const auto& [part, outputs] : parts) add(module, part, role, {outputs, inputs});
    if (!has_bias) return;
    for (const auto& [part, outputs] : parts) add(module, part, Role::kBias, {outputs});
  }

  Parameter& add(const std::string& module, const std::string& part, Role role,
                 const Shape& shape) {
    return parameters_.emplace_back(Parameter{.layer = layer_,
                                              .module = module,
                                              .part = part,
                                              .role = role,
                                              .shape = shape,
                                              .stored_rows = shape[0],
                                              .index = std::ssize(parameters_)});
  }

  const Config& c_;
  int64_t layer_ = kNoLayer;
  std::vector<Parameter> parameters_;
};

/// Gives offsets to the parameters that are trainable, or to those that are not.
Layout lay_out(std::vector<Parameter>& parameters, bool trainable, int64_t layers) {
  Layout layout{std::vector<Span>(Layout::kFirstBlock + layers)};
  for (Parameter& parameter : parameters) {
    const Parameter* before = parameter.index > 0 ? &parameters[parameter.index - 1] : nullptr;
    const bool is_part = before != nullptr && continues(*before, parameter);
    if (is_part && before->trainable != parameter.trainable)
      reject("{} and {} form one tensor, so both must train or neither", before->name(),
             parameter.name());
    if (parameter.trainable != trainable || parameter.is_on_host) continue;
    Span& region = layout.regions[Layout::region_of(parameter)];
    parameter.offset = is_part ? region.count : round_up(region.count, kParameterGranule);
    region.count = parameter.offset + parameter.stored_size();
  }
  int64_t end = 0;
  for (Span& region : layout.regions) {
    region = {end, round_up(region.count, kParameterGranule)};
    end = region.end();
  }
  for (Parameter& parameter : parameters) {
    if (parameter.trainable == trainable && !parameter.is_on_host)
      parameter.offset += layout.regions[Layout::region_of(parameter)].first;
  }
  return layout;
}

}  // namespace

std::string module_name(int64_t layer, std::string_view module) {
  return layer == kNoLayer ? std::string(module) : fmt::format("blocks.{}.{}", layer, module);
}

std::string Parameter::name() const { return module_name(layer, part).append(suffix()); }

bool Parameter::is_used_in_fp32() const {
  return Layout::region_of(*this) == Layout::kVectors && role != Role::kBias &&
         role != Role::kRouter;
}

int64_t Layout::region_of(const Parameter& parameter) {
  if (parameter.is_block_matrix() || parameter.is_adapter()) return kFirstBlock + parameter.layer;
  if (parameter.role == Role::kEmbedding) return kEmbeddings;
  return parameter.role == Role::kHead ? kHead : kVectors;
}

ParameterTable::ParameterTable(Config model_config, const TrainableFilter& trains)
    : config(std::move(model_config)), parameters(ParameterList(config).list()) {
  for (Parameter& parameter : parameters) {
    const bool may_train = !config.lora || parameter.is_adapter() || parameter.is_token_rows ||
                           (config.lora.trains_embeddings && parameter.is_vocabulary());
    parameter.trainable = may_train && parameter.role != Role::kConstant && trains(parameter);
    // Quantising asks for the least memory, so the largest table that is only looked up moves.
    const bool is_looked_up = config.layer_input_size > 0
                                  ? parameter.module == "layer_wte"
                                  : parameter.module == "wte" && !config.tied;
    parameter.is_on_host =
        is_looked_up && !parameter.trainable && config.lora.quantization != Quantization::kNone;
  }
  trainable = lay_out(parameters, true, config.layers);
  frozen = lay_out(parameters, false, config.layers);
}

const Parameter& ParameterTable::table_of(const Parameter& token_rows) const {
  return *std::ranges::find(parameters, token_rows.part, &Parameter::module);
}

std::vector<std::string> ParameterTable::fp8_modules() const {
  std::vector<std::string> names;
  for (const Parameter& parameter : parameters) {
    if (parameter.layer == kNoLayer || parameter.is_adapter()) continue;
    const std::string name = module_name(parameter.layer, parameter.module);
    if (names.empty() || names.back() != name) names.push_back(name);
  }
  return names;
}

}  // namespace kiln
