#include "model/weight_source.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "core/check.h"
#include "core/host_tensor.h"
#include "core/random.h"

namespace kiln {

namespace {

/// matrix += scale · b · a
void add_low_rank(const Tensor& matrix, float scale, const Tensor& b, const Tensor& a) {
  const int64_t rank = a.rows();
  const int64_t cols = a.cols();
#pragma omp parallel for
  for (int64_t row = 0; row < matrix.rows(); ++row) {
    // The small terms are summed first, so that the weight is rounded once.
    std::vector<float> update(cols);
    for (int64_t r = 0; r < rank; ++r) {
      const float factor = scale * b.as<float>()[row * rank + r];
      const float* from = a.as<float>() + r * cols;
      for (int64_t col = 0; col < cols; ++col) update[col] += factor * from[col];
    }
    float* to = matrix.as<float>() + row * cols;
    std::transform(to, to + cols, update.begin(), to, std::plus());
  }
}

WeightSource drawn_weights(const Config& config, uint64_t seed,
                           const std::function<float(const Parameter&)>& deviation_of) {
  return {config, [seed, deviation_of](const Parameter& parameter) {
            if (parameter.is_adapter()) return fresh_adapter(parameter, seed);
            Tensor values = constant_start(parameter);
            if (const float deviation = deviation_of(parameter); deviation > 0) {
              fill_normal(values.as<float>(), values.size(), deviation,
                          Random(seed, Purpose::kInit, 0, parameter.index));
            }
            return values;
          }};
}

}  // namespace

float initial_deviation(Role role, const Config& config) {
  const auto deviation = static_cast<float>(config.initial_deviation);
  if (role == Role::kNormScale || role == Role::kNormBias || role == Role::kBias) return 0;
  // 2L branches add into the residual stream, so each starts smaller by √(2L).
  return role == Role::kResidualMatrix
             ? deviation * (1 / std::sqrt(2 * static_cast<float>(config.layers)))
             : deviation;
}

Tensor constant_start(const Parameter& parameter) {
  Tensor values = host_tensor(parameter.shape);
  if (parameter.role == Role::kNormScale) std::ranges::fill(elements<float>(values), 1.0F);
  return values;
}

Tensor fresh_adapter(const Parameter& parameter, uint64_t seed) {
  Tensor values = host_tensor(parameter.shape);
  if (parameter.role == Role::kLoraB) return values;
  const Random random(seed, Purpose::kInit, 0, parameter.index);
  const float bound = 1 / std::sqrt(static_cast<float>(values.cols()));
  uint64_t index = 0;
  for (float& value : elements<float>(values))
    value = bound * (2 * random.uniform_float(index++) - 1);
  return values;
}

WeightSource fresh_weights(const Config& config, uint64_t seed) {
  return drawn_weights(config, seed, [config](const Parameter& parameter) {
    return initial_deviation(parameter.role, config);
  });
}

WeightSource zero_initialised(const Config& config, uint64_t seed) {
  return drawn_weights(config, seed, [config](const Parameter& parameter) {
    if (parameter.role == Role::kMatrix)
      return 1 / std::sqrt(static_cast<float>(parameter.shape[-1]));
    if (parameter.role != Role::kEmbedding) return 0.0F;
    // As a head, an embedding of this size would start with huge logits.
    return config.tied ? initial_deviation(parameter.role, config) : 1;
  });
}

WeightSource with_vocab(WeightSource source, int64_t vocab) {
  if (vocab == source.config.vocab) return source;
  source.read = [old = ParameterTable(source.config), read = source.read](const Parameter& wanted) {
    Tensor stored = read(old.parameters.at(wanted.index));
    if (stored.shape() == wanted.shape) return stored;
    Tensor grown = host_tensor(wanted.shape);
    convert_on_host(stored, grown.slice(0, stored.rows()));
    const std::span<float> values = elements<float>(grown);
    std::vector<double> sums(grown.cols());
    for (int64_t i = 0; i < stored.size(); ++i) sums[i % sums.size()] += values[i];
    for (int64_t i = stored.size(); i < grown.size(); ++i)
      values[i] = static_cast<float>(sums[i % sums.size()] / static_cast<double>(stored.rows()));
    return grown;
  };
  source.config.vocab = vocab;
  source.is_bf16 = false;
  return source;
}

WeightSource merged(const WeightSource& adapted) {
  std::map<std::pair<int64_t, std::string>, std::vector<Parameter>> adapters;  // A, and then B.
  for (const Parameter& parameter : ParameterTable(adapted.config).parameters) {
    if (parameter.is_adapter()) adapters[{parameter.layer, parameter.part}].push_back(parameter);
  }
  const auto scale = static_cast<float>(adapted.config.lora.scale());
  const auto read = [adapters, scale, read_stored = adapted.read](const Parameter& parameter) {
    Tensor base = read_stored(parameter);
    const auto found = adapters.find({parameter.layer, parameter.part});
    if (!parameter.is_block_matrix() || found == adapters.end()) return base;
    Tensor sum = host_tensor(base.shape());
    convert_on_host(base, sum);
    add_low_rank(sum, scale, with_dtype(read_stored(found->second[1]), DType::kF32),
                 with_dtype(read_stored(found->second[0]), DType::kF32));
    return sum;
  };
  return {adapted.config.without_lora(), read, adapted.hf_config};
}

HostWeights::HostWeights(const WeightSource& source) : table_(source.config) {
  for (const Parameter& parameter : table_.parameters)
    convert_on_host(source.read(parameter), tensors_.emplace_back(host_tensor(parameter.shape)));
}

HostWeights::operator WeightSource() const {
  return {table_.config,
          [tensors = tensors_](const Parameter& parameter) { return tensors.at(parameter.index); }};
}

const Tensor& HostWeights::operator[](std::string_view name) const {
  const auto found = std::ranges::find(table_.parameters, name, &Parameter::name);
  if (found == table_.parameters.end()) fail("the model has no parameter {}", name);
  return (*this)[*found];
}

}  // namespace kiln
