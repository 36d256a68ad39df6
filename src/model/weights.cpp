#include "model/weights.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "core/check.h"
#include "core/host_tensor.h"
#include "ops/convert.h"
#include "ops/dequantize.h"
#include "ops/fp8.h"

namespace kiln {
namespace {

Tensor allocate_any(const Executor& executor, int64_t count, DType dtype) {
  return count > 0 ? executor.allocate({count}, dtype) : Tensor();
}

/// Views of `shape` that start where the parameter does.
Param param_at(const Weights& weights, const Parameter& parameter, const Shape& shape) {
  const auto view = [&](const Tensor& flat, int64_t first) {
    return flat ? flat.slice(first, shape.size()).reshape(shape) : Tensor();
  };
  const Storage& storage = parameter.trainable ? weights.buffers.trainable : weights.buffers.frozen;
  const int64_t in_vectors = parameter.offset - weights.table.layout_of(parameter).vectors().first;
  const bool wants_fp32 =
      parameter.is_of_norm() || (parameter.is_bias() && weights.buffers.dtype == DType::kF32);
  return {wants_fp32 && storage.fp32_vectors ? view(storage.fp32_vectors, in_vectors)
                                             : view(storage.flat, parameter.offset),
          parameter.trainable ? view(weights.buffers.grads, parameter.offset) : Tensor()};
}

/// Where the blocks' matrices start in the frozen layout.
int64_t first_frozen_matrix(const ParameterTable& table) {
  return table.frozen.regions[Layout::kFirstBlock].first;
}

/// LoRA's base is kept in FP8 if its matmuls are, unless the config asks for fewer bits.
Quantization quantization_of(const ParameterTable& table, bool in_fp8) {
  const LoraConfig& lora = table.config.lora;
  const auto odd = std::ranges::find_if(table.parameters, [](const Parameter& parameter) {
    return parameter.is_block_matrix() && parameter.shape.size() % kQuantizationBlock != 0;
  });
  const bool has_odd = odd != table.parameters.end();
  if (lora.quantization == Quantization::kNone)
    return lora && in_fp8 && !has_odd ? Quantization::kFp8 : Quantization::kNone;
  if (has_odd) {
    reject("{} has the shape {}, and only whole blocks of {} weights can be quantised", odd->name(),
           to_string(odd->shape), kQuantizationBlock);
  }
  return lora.quantization;
}

Quantization format_of(const QuantizedMatrix& matrix) {
  return matrix.is_fp8() ? Quantization::kFp8 : Quantization::kNf4;
}

/// Like `param_at`, for a quantised matrix.
QuantizedMatrix quantized_at(const Weights& weights, int64_t offset, const Shape& shape) {
  const QuantizedMatrix& all = weights.buffers.quantized;
  const int64_t first = offset - first_frozen_matrix(weights.table);
  return {
      all.codes.slice(code_bytes(first, format_of(all)), code_bytes(shape.size(), format_of(all))),
      all.scales.slice(first / kQuantizationBlock, shape.size() / kQuantizationBlock), shape};
}

Tensor selector_on_host(const TokenRows& tokens, const Shape& shape) {
  Tensor selector = host_tensor(shape);
  int64_t row = 0;
  for (const int32_t token : tokens.ids()) selector.as<float>()[token * shape[1] + row++] = 1;
  return selector;
}

/// The different RoPEs of a model's layers.
std::vector<RopeConfig> ropes_of(const Config& config) {
  std::vector<RopeConfig> ropes;
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    const std::optional<RopeConfig> rope = config.layer(layer).attention.rope;
    if (rope && std::ranges::count(ropes, *rope) == 0) ropes.push_back(*rope);
  }
  return ropes;
}

/// The attention kernels scale scores by 1/√head_size. For another scale, RoPE multiplies the
/// queries and the keys each by the root of what is missing.
Rotary rotary_of(const AttentionSpec& spec, const std::vector<RopeConfig>& ropes,
                 const Tensor& frequencies) {
  if (!spec.rope) return {};
  const int64_t size = spec.shape.head_size;
  const int64_t index = std::ranges::find(ropes, *spec.rope) - ropes.begin();
  const double missing = spec.scale * std::sqrt(static_cast<double>(size));
  return {frequencies.slice(index * (size / 2), spec.rope->turned(size) / 2),
          static_cast<float>(spec.rope->attention_factor * std::sqrt(missing))};
}

/// Hands out the table's modules by name, each once.
class Modules {
 public:
  explicit Modules(const Weights& weights) : config_(weights.config()) {
    for (const Parameter& parameter : weights.table.parameters) add(weights, parameter);
    if (!weights.buffers.fp8) return;
    int64_t next = 0;
    for (const std::string& name : weights.table.fp8_modules()) {
      unused_[name].matrix.fp8 =
          weights.buffers.fp8.slice(Fp8State::kSites * next++, Fp8State::kSites);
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

  Param table(std::string_view module) { return linear(kNoLayer, module).matrix.weight; }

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
    module.is_base = static_cast<bool>(config_.lora);
    const int64_t size_before = module.matrix.shape().size();
    const Span rows{size_before / parameter.shape[1], parameter.shape[0]};
    rows_of_part_[parameter.part] = rows;
    if (weights.buffers.quantized) {
      module.matrix.quantized = quantized_at(weights, parameter.offset - size_before,
                                             parameter.shape.with(0, rows.end()));
    } else {
      extend_view(weights, parameter, module.matrix.weight);
    }
  }

  void add_adapter(const Weights& weights, const Parameter& parameter, Adapter& adapter) {
    // The blocks' own dropout sites lie below this.
    constexpr int64_t kFirstSite = 1 << 16;
    extend_view(weights, parameter, parameter.role == Role::kLoraA ? adapter.a : adapter.b);
    if (parameter.role == Role::kLoraA) return;
    adapter.outputs.rows[adapter.outputs.count++] = rows_of_part_.at(parameter.part);
    adapter.scale = static_cast<float>(config_.lora.scale());
    adapter.dropout = config_.lora.dropout;
    adapter.dropout_site = kFirstSite + parameter.index;
  }

  /// A further part extends the view that starts at the module's first.
  static void extend_view(const Weights& weights, const Parameter& parameter, Param& whole) {
    const int64_t rows_before = whole.value ? whole.value.shape()[0] : 0;
    Parameter start = parameter;
    start.offset -= whole.value.size();
    whole = param_at(weights, start, parameter.shape.with(0, rows_before + parameter.stored_rows));
  }

  const Config& config_;
  std::map<std::string, Span>
      rows_of_part_;  ///< Within its module. They are the same in all blocks.
  std::map<std::string, Linear> unused_;
};

/// `first` is the branch's first layer. With no norm before it, the plain sum is cast for it.
BranchNorms bind_norms(Modules& modules, int64_t layer, int number, const Linear& first,
                       int64_t dropout_site) {
  BranchNorms norms{modules.norm(layer, fmt::format("norm{}", number)),
                    modules.norm(layer, fmt::format("post_norm{}", number)), dropout_site};
  if (!norms.before) norms.before.fp8 = first.fused_fp8();
  return norms;
}

Block bind_block(Modules& modules, int64_t layer, const LayerSpec& spec, const Rotary& rotary) {
  const int64_t first_site = 3 * layer + 1;  // Dropout's site 0 is the embedding's.
  Block block{
      .layer = layer,
      .attention = {.qkv = modules.linear(layer, "qkv"),
                    .proj = modules.linear(layer, "proj"),
                    .q_norm = modules.norm(layer, "q_norm"),
                    .k_norm = modules.norm(layer, "k_norm"),
                    .norms_span_heads = spec.attention.qk_norm == QkNormKind::kAllHeads,
                    .shape = spec.attention.shape,
                    .rotary = rotary,
                    .dropout_site = first_site},
      .mlp = {modules.linear(layer, "up"), modules.linear(layer, "down"), spec.mlp.activation}};
  block.attention_norms = bind_norms(modules, layer, 1, block.attention.qkv, first_site + 1);
  block.mlp_norms = bind_norms(modules, layer, 2, block.mlp.up, first_site + 2);
  return block;
}

}  // namespace

Storage Storage::allocate(const Executor& executor, const Layout& layout, DType dtype) {
  return {allocate_any(executor, layout.size(), dtype),
          allocate_any(executor, dtype == DType::kF32 ? 0 : layout.vectors().count, DType::kF32)};
}

Weights::Buffers Weights::Buffers::allocate(const Executor& executor, const ParameterTable& table,
                                            DType dtype, bool in_fp8) {
  const Config& config = table.config;
  const Quantization format = quantization_of(table, in_fp8);
  Layout plain = table.frozen;
  if (format != Quantization::kNone) plain.regions.resize(Layout::kFirstBlock);
  Buffers buffers{
      .dtype = dtype,
      .frozen = Storage::allocate(executor, plain, dtype),
      .frequencies = allocate_any(executor, std::ssize(ropes_of(config)) * (config.head_size / 2),
                                  DType::kF32)};
  if (const int64_t count = table.frozen.size() - plain.size(); count > 0) {
    buffers.quantized = {executor.allocate({code_bytes(count, format)}, DType::kU8),
                         executor.allocate({count / kQuantizationBlock}, dtype),
                         {count}};
  }
  if (in_fp8) {
    const int64_t count = std::ssize(table.fp8_modules()) * Fp8State::kSites;
    buffers.fp8 = {executor.allocate({count, kScaleFloats}, DType::kF32),
                   executor.allocate({count}, DType::kF32)};
  }
  return buffers;
}

void Weights::Buffers::set_grads(const Executor& executor, const Config& config, Tensor gradients) {
  grads = std::move(gradients);
  if (const TokenRows& tokens = config.lora.token_rows; grads && tokens)
    selector = executor.allocate({config.padded_vocab(), tokens.padded_size()}, dtype);
}

Weights::Weights(ParameterTable parameter_table, Buffers memory)
    : table(std::move(parameter_table)), buffers(std::move(memory)) {
  const Config& c = table.config;
  Modules modules(*this);
  wte = modules.table("wte");
  wpe = modules.table("wpe");
  head = c.tied ? wte : modules.table("head");
  wte_rows = modules.table("wte_rows");
  head_rows = c.tied ? wte_rows : modules.table("head_rows");
  // Only norms read the residual stream, and they ignore its scale but for their epsilon. So it is
  // kept divided by `branch_scale`, and the branches need no factor.
  embedding_scale = static_cast<float>(c.embedding_scale / c.branch_scale);
  const std::vector<RopeConfig> ropes = ropes_of(c);
  for (int64_t layer = 0; layer < c.layers; ++layer) {
    const LayerSpec spec = c.layer(layer);
    blocks.push_back(
        bind_block(modules, layer, spec, rotary_of(spec.attention, ropes, buffers.frequencies)));
  }
  final_norm = modules.norm(kNoLayer, "final_norm");
  modules.check_all_used();
}

Param Weights::operator[](const Parameter& parameter) const {
  return param_at(*this, parameter, parameter.shape);
}

void Weights::clear(const Executor& executor) const {
  for (const Tensor& tensor :
       {buffers.trainable.flat, buffers.trainable.fp32_vectors, buffers.frozen.flat,
        buffers.frozen.fp32_vectors, buffers.grads, buffers.fp8.scales, buffers.fp8.amax})
    executor.fill_bytes(tensor, 0);
  if (const Tensor& selector = buffers.selector)
    executor.upload(selector_on_host(config().lora.token_rows, selector.shape()), selector);
  int64_t first = 0;
  for (const RopeConfig& rope : ropes_of(config())) {
    std::vector<float> values = rope_frequencies(rope, config().head_size);
    values.resize(config().head_size / 2);
    const Tensor to = buffers.frequencies.slice(first, std::ssize(values));
    executor.upload({values.data(), to.shape(), DType::kF32}, to);
    first += to.size();
  }
}

void Weights::upload(const Executor& executor, const Parameter& parameter,
                     const Tensor& host) const {
  if (parameter.is_token_rows) {
    const Tensor frozen = (*this)[table.table_of(parameter)].value;
    int64_t row = 0;
    for (const int32_t token : config().lora.token_rows.ids())
      executor.upload(host.slice(row++, 1), frozen.slice(token, 1));
  }
  if (!buffers.quantized || !parameter.is_block_matrix()) {
    executor.upload(host, (*this)[parameter].value);
    return;
  }
  const QuantizedMatrix to = quantized_at(*this, parameter.offset, parameter.shape);
  const QuantizedMatrix from = quantize(host, format_of(to), to.scales.dtype());
  executor.upload(from.codes, to.codes);
  executor.upload(from.scales, to.scales);
}

void Weights::place_token_rows(Executor& executor) const {
  const std::span<const int32_t> ids = config().lora.token_rows.ids();
  // Tokens with consecutive ids move together.
  for (int64_t first = 0, count = 1; first < std::ssize(ids); first += count) {
    count = 1;
    while (first + count < std::ssize(ids) && ids[first + count] == ids[first] + count) ++count;
    executor.run(Convert{wte_rows.value.slice(first, count), wte.value.slice(ids[first], count)});
    if (config().tied) continue;
    executor.run(Convert{head_rows.value.slice(first, count), head.value.slice(ids[first], count)});
  }
}

Weights load_weights(const Executor& executor, const WeightSource& source, DType dtype,
                     const LoadOptions& options) {
  const ParameterTable table(source.config, options.trains);
  Weights::Buffers buffers = Weights::Buffers::allocate(
      executor, table, options.frozen_in_bf16 ? DType::kBF16 : dtype, options.fp8);
  buffers.dtype = dtype;
  buffers.trainable = Storage::allocate(executor, table.trainable, dtype);
  if (!options.frozen_in_bf16)
    buffers.set_grads(
        executor, table.config,
        allocate_any(executor, table.trainable.size(), options.grad_dtype.value_or(dtype)));
  Weights weights(table, buffers);
  if (executor.dry()) return weights;
  weights.clear(executor);
  for (const Parameter& parameter : table.parameters)
    weights.upload(executor, parameter, source.read(parameter));
  return weights;
}

}  // namespace kiln
