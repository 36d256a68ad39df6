#include "model/weight_source.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "core/check.h"
#include "core/host_tensor.h"
#include "core/random.h"

namespace kiln {

namespace {

WeightSource drawn_weights(const Config& config, uint64_t seed,
                           const std::function<float(const Parameter&)>& deviation_of) {
  return {config, [config, seed, deviation_of](const Parameter& parameter) {
            if (parameter.is_adapter()) return fresh_adapter(parameter, seed);
            Tensor values = constant_start(parameter);
            if (parameter.module == "q_norm" && parameter.role == Role::kNormScale) {
              // Scores start with a variance of 1, also where the family does not scale them.
              const AttentionSpec spec = config.layer(parameter.layer).attention;
              std::ranges::fill(
                  elements<float>(values),
                  static_cast<float>(1 / (spec.scale * std::sqrt(spec.shape.head_size))));
            }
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
  if (role == Role::kConvolution) return 1 / std::sqrt(float{DeltaShape::kTaps});
  constexpr std::array kDrawn{Role::kEmbedding, Role::kHead, Role::kMatrix, Role::kResidualMatrix,
                              Role::kRouter};
  if (std::ranges::count(kDrawn, role) == 0) return 0;
  // 2L branches add into the residual stream, so each starts smaller by √(2L).
  return role == Role::kResidualMatrix
             ? deviation * (1 / std::sqrt(2 * static_cast<float>(config.layers)))
             : deviation;
}

Tensor constant_start(const Parameter& parameter) {
  Tensor values = host_tensor(parameter.shape);
  if (parameter.role == Role::kNormScale || parameter.role == Role::kBareScale ||
      parameter.role == Role::kConstant)
    std::ranges::fill(elements<float>(values), 1.0F);
  if (parameter.role != Role::kDecayRate && parameter.role != Role::kDecayBias) return values;
  // As in Mamba-2, the heads' rates span 1 to 16 and their steps 0.001 to 0.1, so that some
  // remember a token and others a thousand. dt_bias is a step before softplus.
  for (int64_t head = 0; head < values.size(); ++head) {
    const float place = (static_cast<float>(head) + 0.5F) / static_cast<float>(values.size());
    values.as<float>()[head] =
        std::log(parameter.role == Role::kDecayRate ? 1 + 15 * place
                                                    : std::expm1(0.001F * std::pow(100.0F, place)));
  }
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
    if (parameter.role == Role::kMatrix || parameter.role == Role::kConvolution ||
        parameter.role == Role::kRouter)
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
    if (wanted.shape[0] < stored.rows()) return stored.slice(0, wanted.shape[0]);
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

Tensor with_rows(const Tensor& table, std::span<const int32_t> tokens, const Tensor& rows) {
  Tensor result = host_tensor(table.shape());
  convert_on_host(table, result);
  for (int64_t i = 0; i < std::ssize(tokens); ++i)
    convert_on_host(rows.slice(i, 1), result.slice(tokens[i], 1));
  return result;
}

WeightSource with_token_rows_from_tables(WeightSource source) {
  if (!source.config.lora.token_rows) return source;
  source.read = [all = ParameterTable(source.config), read = source.read](const Parameter& wanted) {
    if (!wanted.is_token_rows) return read(wanted);
    const Tensor table = read(all.table_of(wanted));
    Tensor rows = host_tensor(wanted.shape);
    int64_t next = 0;
    for (const int32_t token : all.config.lora.token_rows.ids())
      convert_on_host(table.slice(token, 1), rows.slice(next++, 1));
    return rows;
  };
  return source;
}

Tensor plus_low_rank(const Tensor& matrix, float scale, const Tensor& b, const Tensor& a) {
  Tensor sum = host_tensor(matrix.shape());
  convert_on_host(matrix, sum);
  const Tensor left = with_dtype(b, DType::kF32);
  const Tensor right = with_dtype(a, DType::kF32);
  const int64_t rank = b.cols();
  const int64_t rows_of_each = b.rows() / (a.rows() / rank);
  const int64_t cols = a.cols();
#pragma omp parallel for
  for (int64_t row = 0; row < sum.rows(); ++row) {
    // The small terms are summed first, so that the weight is rounded once.
    std::vector<float> update(cols);
    for (int64_t r = 0; r < rank; ++r) {
      const float factor = scale * left.as<float>()[row * rank + r];
      const float* from = right.as<float>() + (row / rows_of_each * rank + r) * cols;
      for (int64_t col = 0; col < cols; ++col) update[col] += factor * from[col];
    }
    float* to = sum.as<float>() + row * cols;
    std::transform(to, to + cols, update.begin(), to, std::plus());
  }
  return sum;
}

WeightSource merged(const WeightSource& adapted) {
  // A matrix has an A and then a B, and a table has its token rows.
  std::map<std::pair<int64_t, std::string>, std::vector<Parameter>> updates;
  for (const Parameter& parameter : ParameterTable(adapted.config).parameters) {
    if (parameter.is_adapter() || parameter.is_token_rows)
      updates[{parameter.layer, parameter.part}].push_back(parameter);
  }
  const auto read = [updates, lora = adapted.config.lora,
                     read_stored = adapted.read](const Parameter& parameter) {
    Tensor base = read_stored(parameter);
    const auto found = updates.find({parameter.layer, parameter.part});
    if (parameter.is_bias() || found == updates.end()) return base;
    const std::vector<Parameter>& parts = found->second;
    if (parameter.is_vocabulary())
      return with_rows(base, lora.token_rows.ids(), read_stored(parts[0]));
    return plus_low_rank(base, static_cast<float>(lora.scale()), read_stored(parts[1]),
                         read_stored(parts[0]));
  };
  return {adapted.config.without_lora(), read, adapted.hf_config, false, adapted.others};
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
