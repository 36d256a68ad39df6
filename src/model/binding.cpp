// The constructor of Weights, which gives each layer its views of the parameter table's buffers.

#include <cmath>
#include <map>
#include "core/check.h"
#include "model/rope_table.h"
#include "model/weights.h"

namespace kiln {
namespace {

/// Hands out the table's modules by name, each once.
class Modules {
 public:
  explicit Modules(const Weights& weights) : config_(weights.config()) {
    for (const Parameter& parameter : weights.table.parameters) add(weights, parameter);
    for (const auto& [name, stacked] : weights.buffers.bank.linears)
      unused_.at(name).stacked = stacked;
    if (!weights.buffers.fp8) return;
    int64_t first = 0;
    for (const std::string& name : weights.table.fp8_modules()) {
      Matrix& matrix = unused_[name].matrix;
      matrix.fp8 = weights.buffers.fp8.slice(first, Fp8State::kSites);
      matrix.dithered_scale = weights.buffers.dithered.slice(first + Fp8State::kWeight, 1);
      first += Fp8State::kSites;
    }
  }

  /// Empty if the model has no such module.
  Linear linear(int64_t layer, std::string_view module) {
    const auto found = unused_.extract(module_name(layer, module));
    return found ? found.mapped() : Linear();
  }

  Norm norm(int64_t layer, std::string_view module) {
    const Linear found = linear(layer, module);
    // The Weights' constructor says why `branch_scale` enters here.
    const double epsilon = config_.norm_epsilon / (config_.branch_scale * config_.branch_scale);
    return {found.matrix.weight, found.bias, config_.lora ? Fp8State() : found.matrix.fp8,
            static_cast<float>(epsilon), config_.family->block.rms_norm};
  }

  Param param(int64_t layer, std::string_view module) {
    return linear(layer, module).matrix.weight;
  }

  void check_all_used() const {
    if (!unused_.empty()) fail("the model makes no use of {}", unused_.begin()->first);
  }

 private:
  void add(const Weights& weights, const Parameter& parameter) {
    Linear& module = unused_[module_name(parameter.layer, parameter.module)];
    if (parameter.is_adapter()) {
      add_adapter(weights, parameter, module.adapter);
      return;
    }
    if (!parameter.is_block_matrix()) {
      extend_view(weights, parameter, parameter.is_bias() ? module.bias : module.matrix.weight);
      return;
    }
    module.is_base = config_.lora || weights.buffers.quantized;
    const int64_t size_before = module.matrix.shape().size();
    const Span rows{size_before / parameter.shape[1], parameter.shape[0]};
    rows_of_part_[module_name(parameter.layer, parameter.part)] = rows;
    if (weights.buffers.quantized) {
      module.matrix.quantized =
          weights.quantized_at(parameter.offset - size_before, parameter.shape.with(0, rows.end()));
    } else {
      extend_view(weights, parameter, module.matrix.weight);
    }
  }

  void add_adapter(const Weights& weights, const Parameter& parameter, Adapter& adapter) {
    // The blocks' own dropout sites lie below this.
    constexpr int64_t kFirstSite = 1 << 16;
    extend_view(weights, parameter, parameter.role == Role::kLoraA ? adapter.a : adapter.b);
    if (parameter.role == Role::kLoraA) return;
    adapter.outputs.rows[adapter.outputs.count++] =
        rows_of_part_.at(module_name(parameter.layer, parameter.part));
    adapter.scale = static_cast<float>(config_.lora.scale());
    adapter.dropout = config_.lora.dropout;
    adapter.base_is_in_fp8 = static_cast<bool>(weights.buffers.fp8);
    adapter.dropout_site = kFirstSite + parameter.index;
  }

  /// A further part extends the view that starts at the module's first.
  static void extend_view(const Weights& weights, const Parameter& parameter, Param& whole) {
    const int64_t rows_before = whole.value ? whole.value.shape()[0] : 0;
    Parameter start = parameter;
    start.offset -= whole.value.size();
    whole = weights.operand_at(start, parameter.shape.with(0, rows_before + parameter.stored_rows));
  }

  const Config& config_;
  std::map<std::string, Span> rows_of_part_;  ///< Within its module.
  std::map<std::string, Linear> unused_;
};

/// The attention kernels scale scores by 1/√head_size. For another scale, RoPE multiplies the
/// queries and the keys each by the root of what is missing.
Rotary rotary_of(const AttentionSpec& spec, const RopeTable& ropes, const Tensor& frequencies) {
  if (!spec.rope) return {};
  const Span own = ropes.span_of(spec);
  const double missing = spec.scale * std::sqrt(static_cast<double>(spec.shape.head_size));
  return {frequencies.slice(own.first, own.count),
          static_cast<float>(spec.rope->attention_factor * std::sqrt(missing))};
}

/// `first` is the branch's first layer. With no norm before it, the plain sum is cast for it.
BranchNorms bind_norms(Modules& modules, int64_t layer, int number, const Linear& first,
                       int64_t dropout_site) {
  BranchNorms norms{modules.norm(layer, fmt::format("norm{}", number)),
                    modules.norm(layer, fmt::format("post_norm{}", number)), dropout_site};
  if (!norms.before) norms.before.fp8 = first.fused_fp8();
  return norms;
}

SelfAttention bind_attention(Modules& modules, int64_t layer, const AttentionSpec& spec,
                             const Rotary& rotary, int64_t dropout_site) {
  return {.qkv = modules.linear(layer, "qkv"),
          .proj = modules.linear(layer, "proj"),
          .q_norm = modules.norm(layer, "q_norm"),
          .k_norm = modules.norm(layer, "k_norm"),
          .norms_span_heads = spec.qk_norm == QkNormKind::kAllHeads,
          .shape = spec.shape,
          .layout = spec.layout,
          .kv_layer = spec.kv_layer,
          .lends_kv = spec.lends_kv,
          .rotary = rotary,
          .dropout_site = dropout_site,
          .sinks = modules.param(layer, "sinks")};
}

DeltaNet bind_delta_net(Modules& modules, int64_t layer, const DeltaShape& shape) {
  return {.in = modules.linear(layer, "delta_in"),
          .out = modules.linear(layer, "delta_out"),
          .conv = modules.param(layer, "delta_conv"),
          .a_log = modules.param(layer, "a_log"),
          .dt_bias = modules.param(layer, "dt_bias"),
          .norm = modules.norm(layer, "delta_norm"),
          .shape = shape};
}

/// Several matmuls take the mixture's input, so nothing is cast to FP8 on the way to one of them.
Mixture bind_mixture(Modules& modules, int64_t layer, const ExpertsSpec& spec, Mlp shared) {
  for (Linear* linear : {&shared.up, &shared.down}) {
    if (!linear->is_base) linear->matrix.fp8 = {};
  }
  const Linear router = modules.linear(layer, "router");
  const auto channels = static_cast<float>(router.matrix.shape()[1]);
  return {.router = {router.matrix.weight, router.bias, modules.param(layer, "expert_scales"),
                     spec.picks, spec.shared == SharedMlp::kNormed ? 1 / std::sqrt(channels) : 1,
                     spec.renormalise},
          .experts = {modules.linear(layer, "experts_up"),
                      modules.linear(layer, "experts_down"),
                      {shared.activation == Activation::kGeglu, static_cast<float>(spec.limit)}},
          .shared = shared,
          .shared_gate = modules.param(layer, "shared_gate"),
          .router_norm = modules.norm(layer, "router_norm"),
          .experts_norm = modules.norm(layer, "experts_norm"),
          .after_shared = modules.norm(layer, "post_shared_norm"),
          .after_experts = modules.norm(layer, "post_experts_norm")};
}

Block bind_block(Modules& modules, int64_t layer, const LayerSpec& spec, const Rotary& rotary) {
  const int64_t first_site = 3 * layer + 1;  // Dropout's site 0 is the embedding's.
  Block block{.layer = layer};
  if (spec.delta) {
    block.delta = bind_delta_net(modules, layer, *spec.delta);
  } else {
    block.attention = bind_attention(modules, layer, spec.attention, rotary, first_site);
  }
  block.mixer_norms = bind_norms(modules, layer, 1,
                                 spec.delta ? block.delta.in : block.attention.qkv, first_site + 1);
  block.mlp = {modules.linear(layer, "up"), modules.linear(layer, "down"), spec.mlp.activation};
  block.mlp_norms = bind_norms(modules, layer, 2, block.mlp.up, first_site + 2);
  if (spec.experts) {
    block.mixture = bind_mixture(modules, layer, *spec.experts, std::exchange(block.mlp, {}));
    block.mlp_norms.before.fp8 = {};
  }
  if (spec.input_size > 0) {
    block.input = {modules.linear(layer, "input_gate"),
                   modules.linear(layer, "input_proj"),
                   {layer * spec.input_size, spec.input_size, 0}};
    block.input_norms =
        bind_norms(modules, layer, 3, block.input.gate, 3 * Config::kMostLayers + 1 + layer);
    block.input_norms.after.epsilon *= LayerEmbeddings::kSquaredExcess;
  }
  (spec.input_size > 0 ? block.input_norms : block.mlp_norms).multiplier =
      modules.param(layer, "scalar").value;
  return block;
}

}  // namespace

Weights::Weights(ParameterTable parameter_table, Buffers memory)
    : table(std::move(parameter_table)), buffers(std::move(memory)) {
  const Config& c = table.config;
  Modules modules(*this);
  wte = modules.param(kNoLayer, "wte");
  wpe = modules.param(kNoLayer, "wpe");
  head = c.tied ? wte : modules.param(kNoLayer, "head");
  wte_rows = modules.param(kNoLayer, "wte_rows");
  head_rows = c.tied ? wte_rows : modules.param(kNoLayer, "head_rows");
  layer_embeddings = {modules.param(kNoLayer, "layer_wte"), modules.linear(kNoLayer, "layer_proj"),
                      modules.norm(kNoLayer, "layer_norm")};
  // Only norms read the residual stream, and they ignore its scale but for their epsilon. So it is
  // kept divided by `branch_scale`, and the branches need no factor.
  embedding_scale = static_cast<float>(c.embedding_scale / c.branch_scale);
  const RopeTable ropes(c);
  for (int64_t layer = c.present_layers().first; layer < c.present_layers().end(); ++layer) {
    const LayerSpec spec = c.layer(layer);
    blocks.push_back(
        bind_block(modules, layer, spec, rotary_of(spec.attention, ropes, buffers.frequencies)));
  }
  final_norm = modules.norm(kNoLayer, "final_norm");
  modules.check_all_used();
}

}  // namespace kiln
