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
    for (layer_ = 0; layer_ < c_.layers; ++layer_) add_block(c_.layer(layer_));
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

  void add_block(const LayerSpec& spec) {
    const bool norms_precede = spec.norm_place == NormPlace::kBefore;
    if (norms_precede) add_norm("norm1", c_.channels);
    add_attention(spec.attention);
    add_norm(norms_precede ? "norm2" : "post_norm1", c_.channels);
    add_mlp(spec.mlp);
    if (!norms_precede) add_norm("post_norm2", c_.channels);
  }

  void add_attention(const AttentionSpec& spec) {
    const AttentionShape& s = spec.shape;
    // Muon and LoRA must see the matrices as the family has them: as one, or as three.
    const Parts qkv = spec.fused_qkv
                          ? Parts{{"qkv", s.qkv_width()}}
                          : Parts{{"q", s.query_width()}, {"k", s.kv_width()}, {"v", s.kv_width()}};
    add_linear("qkv", qkv, c_.channels, Role::kMatrix, spec.qkv_bias);
    if (spec.qk_norm != QkNormKind::kNone) {
      const bool spans_heads = spec.qk_norm == QkNormKind::kAllHeads;
      add_norm("q_norm", spans_heads ? s.query_width() : s.head_size);
      add_norm("k_norm", spans_heads ? s.kv_width() : s.head_size);
    }
    add_linear("proj", {{"proj", c_.channels}}, s.query_width(), Role::kResidualMatrix,
               spec.proj_bias);
  }

  void add_mlp(const MlpSpec& spec) {
    Parts up{{"up", spec.width}};
    if (spec.activation == Activation::kSwiglu)
      up = spec.fused_gate_up ? Parts{{"up", 2 * spec.width}}
                              : Parts{{"gate", spec.width}, {"up", spec.width}};
    add_linear("up", up, c_.channels, Role::kMatrix, spec.bias);
    add_linear("down", {{"down", c_.channels}}, spec.width, Role::kResidualMatrix, spec.bias);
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
        add(p->module, p->part, Role::kLoraA, {c_.lora.rank, p->shape[1]});
      for (auto p = first; p != end; ++p)
        add(p->module, p->part, Role::kLoraB, {p->shape[0], c_.lora.rank});
    }
  }

  void add_token_rows(const std::string& table, Role role) {
    const TokenRows& tokens = c_.lora.token_rows;
    Parameter& rows = add(table + "_rows", table, role, {tokens.size(), c_.channels});
    rows.stored_rows = tokens.padded_size();
    rows.is_token_rows = true;
  }

  void add_norm(const char* module, int64_t size) {
    add(module, module, Role::kNormScale, {size});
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
    if (parameter.trainable != trainable) continue;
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
    if (parameter.trainable == trainable)
      parameter.offset += layout.regions[Layout::region_of(parameter)].first;
  }
  return layout;
}

}  // namespace

std::string module_name(int64_t layer, std::string_view module) {
  return layer == kNoLayer ? std::string(module) : fmt::format("blocks.{}.{}", layer, module);
}

std::string Parameter::name() const {
  return fmt::format("{}.{}", module_name(layer, part), kind());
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
    parameter.trainable = may_train && trains(parameter);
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
