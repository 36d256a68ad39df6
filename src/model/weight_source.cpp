#include "model/weight_source.h"

#include <algorithm>
#include <cmath>

#include "core/check.h"
#include "core/host_tensor.h"
#include "core/random.h"

namespace kiln {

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

WeightSource fresh_weights(const Config& config, uint64_t seed) {
  return {config, [config, seed](const Parameter& parameter) {
            Tensor values = constant_start(parameter);
            if (const float deviation = initial_deviation(parameter.role, config); deviation > 0) {
              fill_normal(values.as<float>(), values.size(), deviation,
                          Random(seed, Purpose::kInit, 0, parameter.index));
            }
            return values;
          }};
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
  return source;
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
