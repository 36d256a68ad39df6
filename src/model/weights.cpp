#include "model/weights.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "core/check.h"
#include "core/host_tensor.h"
#include "model/rope_table.h"
#include "ops/convert.h"
#include "ops/dequantize.h"
#include "ops/fp8.h"
#include "ops/scale_add.h"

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
  if (parameter.is_on_host) return {weights.buffers.host_table};
  const Storage& storage = parameter.trainable ? weights.buffers.trainable : weights.buffers.frozen;
  const int64_t in_vectors = parameter.offset - weights.table.layout_of(parameter).vectors().first;
  const bool wants_fp32 =
      parameter.is_used_in_fp32() || (parameter.is_bias() && weights.buffers.dtype == DType::kF32);
  return {wants_fp32 && storage.fp32_vectors ? view(storage.fp32_vectors, in_vectors)
                                             : view(storage.flat, parameter.offset),
          parameter.trainable ? view(weights.buffers.grads, parameter.offset) : Tensor()};
}

/// Where the blocks' matrices start in the frozen layout.
int64_t first_frozen_matrix(const ParameterTable& table) {
  return table.frozen.regions[Layout::kFirstBlock].first;
}

void check_whole_blocks(const ParameterTable& table) {
  for (const Parameter& parameter : table.parameters) {
    if (parameter.is_block_matrix() && parameter.shape.size() % kQuantizationBlock != 0) {
      reject("{} has the shape {}, and only whole blocks of {} weights can be quantised",
             parameter.name(), to_string(parameter.shape), kQuantizationBlock);
    }
  }
}

QuantizedWeights allocate_quantized(const Executor& executor, int64_t count, Quantization format,
                                    DType dtype) {
  return {executor.allocate({code_bytes(count, format)}, DType::kU8),
          executor.allocate({count / kQuantizationBlock}, dtype), format};
}

void upload_quantized(const Executor& executor, const Tensor& host, const QuantizedWeights& to) {
  const QuantizedMatrix from = quantize(host, to.format, to.scales.dtype());
  executor.upload(from.codes, to.codes);
  executor.upload(from.scales, to.scales);
}

/// The part of `vectors_plus_one` that belongs to the trainable vectors, or to the frozen ones.
Tensor plus_one_of(const Weights& weights, bool trainable) {
  const int64_t count = weights.table.trainable.vectors().count;
  const Tensor& all = weights.buffers.vectors_plus_one;
  return trainable ? all.slice(0, count) : all.slice(count, all.size() - count);
}

void place_token_rows(Executor& executor, const Weights& w) {
  const std::span<const int32_t> ids = w.config().lora.token_rows.ids();
  // Tokens with consecutive ids move together.
  for (int64_t first = 0, count = 1; first < std::ssize(ids); first += count) {
    count = 1;
    while (first + count < std::ssize(ids) && ids[first + count] == ids[first] + count) ++count;
    executor.run(
        Convert{w.wte_rows.value.slice(first, count), w.wte.value.slice(ids[first], count)});
    if (w.config().tied) continue;
    executor.run(
        Convert{w.head_rows.value.slice(first, count), w.head.value.slice(ids[first], count)});
  }
}

Tensor selector_on_host(const TokenRows& tokens, const Shape& shape) {
  Tensor selector = host_tensor(shape);
  int64_t row = 0;
  for (const int32_t token : tokens.ids()) selector.as<float>()[token * shape[1] + row++] = 1;
  return selector;
}

}  // namespace

Storage Storage::allocate(const Executor& executor, const Layout& layout, DType dtype) {
  return {allocate_any(executor, layout.size(), dtype),
          allocate_any(executor, dtype == DType::kF32 ? 0 : layout.vectors().count, DType::kF32)};
}

Weights::Buffers Weights::Buffers::allocate(const Executor& executor, const ParameterTable& table,
                                            DType dtype, bool in_fp8, bool frozen_in_bf16) {
  const DType frozen_dtype = frozen_in_bf16 ? DType::kBF16 : dtype;
  const Config& config = table.config;
  const Quantization format = config.lora.quantization;
  Layout plain = table.frozen;
  if (format != Quantization::kNone) {
    check_whole_blocks(table);
    plain.regions.resize(Layout::kFirstBlock);
  }
  Buffers buffers{
      .dtype = dtype,
      .frozen = Storage::allocate(executor, plain, frozen_dtype),
      .frequencies = allocate_any(executor, std::ssize(RopeTable(config).values), DType::kF32)};
  if (config.family->block.offset_norms)
    buffers.vectors_plus_one = executor.allocate(
        {table.trainable.vectors().count + table.frozen.vectors().count}, DType::kF32);
  for (const Parameter& parameter : table.parameters) {
    if (parameter.is_on_host)
      buffers.host_table = executor.allocate_on_host(parameter.shape, frozen_dtype);
  }
  if (const int64_t count = table.frozen.size() - plain.size(); count > 0) {
    buffers.quantized = {allocate_quantized(executor, count, format, dtype), {count}};
  }
  if (in_fp8) {
    const int64_t count = std::ssize(table.fp8_modules()) * Fp8State::kSites;
    buffers.fp8 = {executor.allocate({count, kScaleFloats}, DType::kF32),
                   executor.allocate({count}, DType::kF32)};
    buffers.dithered = executor.allocate(buffers.fp8.scales.shape(), DType::kF32);
  }
  return buffers;
}

void Weights::Buffers::set_grads(const Executor& executor, const Config& config, Tensor gradients) {
  grads = std::move(gradients);
  if (const TokenRows& tokens = config.lora.token_rows; grads && tokens)
    selector = executor.allocate({config.padded_vocab(), tokens.padded_size()}, dtype);
}

Param Weights::operator[](const Parameter& parameter) const {
  return param_at(*this, parameter, parameter.shape);
}

Param Weights::operand_at(const Parameter& parameter, const Shape& shape) const {
  Param param = param_at(*this, parameter, shape);
  if (parameter.role == Role::kNormOffset)
    param.value =
        plus_one_of(*this, parameter.trainable)
            .slice(parameter.offset - table.layout_of(parameter).vectors().first, shape.size());
  return param;
}

QuantizedMatrix Weights::quantized_at(int64_t offset, const Shape& shape) const {
  return {buffers.quantized.slice(offset - first_frozen_matrix(table), shape.size()), shape};
}

void Weights::clear(const Executor& executor) const {
  for (const Tensor& tensor :
       {buffers.trainable.flat, buffers.trainable.fp32_vectors, buffers.frozen.flat,
        buffers.frozen.fp32_vectors, buffers.grads, buffers.fp8.scales, buffers.fp8.amax,
        buffers.quantized_head.codes, buffers.quantized_head.scales})
    executor.fill_bytes(tensor, 0);
  if (const Tensor& selector = buffers.selector)
    executor.upload(selector_on_host(config().lora.token_rows, selector.shape()), selector);
  std::vector<float> frequencies = RopeTable(config()).values;
  if (buffers.frequencies)
    executor.upload({frequencies.data(), buffers.frequencies.shape(), DType::kF32},
                    buffers.frequencies);
}

void Weights::upload(const Executor& executor, const Parameter& parameter,
                     const Tensor& host) const {
  if (parameter.is_token_rows) {
    const Tensor frozen = (*this)[table.table_of(parameter)].value;
    int64_t row = 0;
    for (const int32_t token : config().lora.token_rows.ids())
      executor.upload(host.slice(row++, 1), frozen.slice(token, 1));
  }
  if (parameter.role == Role::kNormOffset)
    executor.upload(plus(host, 1), operand_at(parameter, parameter.shape).value);
  if (!buffers.quantized || !parameter.is_block_matrix()) {
    executor.upload(host, (*this)[parameter].value);
    return;
  }
  upload_quantized(executor, host, quantized_at(parameter.offset, parameter.shape));
}

void Weights::refresh(Executor& executor) const {
  place_token_rows(executor, *this);
  const Span vectors = table.trainable.vectors();
  if (!buffers.vectors_plus_one || vectors.count == 0) return;
  const Storage& own = buffers.trainable;
  executor.run(ScaleAdd{
      .x = own.fp32_vectors ? own.fp32_vectors : own.flat.slice(vectors.first, vectors.count),
      .y = plus_one_of(*this, true),
      .offset = 1});
}

Weights load_weights(const Executor& executor, const WeightSource& source, DType dtype,
                     const LoadOptions& options) {
  const ParameterTable table(source.config, options.trains);
  Weights::Buffers buffers =
      Weights::Buffers::allocate(executor, table, dtype, options.fp8, options.frozen_in_bf16);
  buffers.trainable = Storage::allocate(executor, table.trainable, dtype);
  if (options.has_grads && !options.frozen_in_bf16)
    buffers.set_grads(
        executor, table.config,
        allocate_any(executor, table.trainable.size(), options.grad_dtype.value_or(dtype)));
  const Config& config = table.config;
  if (const Shape head{config.padded_vocab(), config.channels}; options.int8_head)
    buffers.quantized_head = {allocate_quantized(executor, head.size(), Quantization::kInt8, dtype),
                              head};
  buffers.bank = load_adapter_bank(executor, options.bank, dtype);
  Weights weights(table, buffers);
  if (executor.dry()) return weights;
  weights.clear(executor);
  for (const Parameter& parameter : table.parameters) {
    const Tensor host = source.read(parameter);
    weights.upload(executor, parameter, host);
    if (buffers.quantized_head && parameter.module == (config.tied ? "wte" : "head"))
      upload_quantized(executor, host, buffers.quantized_head.slice(0, host.size()));
  }
  return weights;
}

}  // namespace kiln
