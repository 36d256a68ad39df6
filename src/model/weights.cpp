#include "model/weights.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "core/host_tensor.h"

namespace kiln {

Weights::Weights(const Config& model_config, const Tensor& buffer) : config(model_config) {
  int64_t offset = 0;
  const auto place = [&](std::string name, const Shape& shape, Role role) {
    Tensor tensor = buffer.slice(offset, shape.size()).reshape(shape);
    parameters.push_back({std::move(name), tensor, role, offset});
    offset += round_up(shape.size(), kParameterGranule);
    return tensor;
  };
  const int64_t c = config.channels;
  const auto norm = [&](const std::string& name) {
    return Affine{place(name + ".weight", {c}, Role::kNormScale),
                  place(name + ".bias", {c}, Role::kBias)};
  };
  const auto linear = [&](const std::string& name, int64_t outputs, int64_t inputs, Role role) {
    return Affine{place(name + ".weight", {outputs, inputs}, role),
                  place(name + ".bias", {outputs}, Role::kBias)};
  };

  wte = place("wte.weight", {config.padded_vocab(), c}, Role::kEmbedding);
  parameters.back().tensor = wte.slice(0, config.vocab);
  wpe = place("wpe.weight", {config.context, c}, Role::kEmbedding);
  for (int64_t layer = 0; layer < config.layers; ++layer) {
    const std::string h = fmt::format("h.{}.", layer);
    blocks.push_back({.ln1 = norm(h + "ln_1"),
                      .qkv = linear(h + "attn.c_attn", 3 * c, c, Role::kMatrix),
                      .proj = linear(h + "attn.c_proj", c, c, Role::kResidualMatrix),
                      .ln2 = norm(h + "ln_2"),
                      .up = linear(h + "mlp.c_fc", 4 * c, c, Role::kMatrix),
                      .down = linear(h + "mlp.c_proj", c, 4 * c, Role::kResidualMatrix)});
  }
  lnf = norm("ln_f");
  flat = buffer.slice(0, offset);
}

Weights Weights::layout_of(const Config& config) {
  return {config, Arena().allocate({int64_t{1} << 56}, DType::kU8)};
}

int64_t Weights::flat_size(const Config& config) { return layout_of(config).flat.size(); }

std::vector<Tensor*> Weights::norm_tensors() {
  std::vector<Tensor*> tensors{&lnf.weight, &lnf.bias};
  for (Block& block : blocks) {
    tensors.insert(tensors.end(),
                   {&block.ln1.weight, &block.ln1.bias, &block.ln2.weight, &block.ln2.bias});
  }
  return tensors;
}

void Weights::use_norms_of(Weights fp32) {
  const std::vector<Tensor*> theirs = fp32.norm_tensors();
  auto next = theirs.begin();
  for (Tensor* tensor : norm_tensors()) *tensor = **next++;
}

Weights allocate_flat(const Executor& executor, const Config& config, DType dtype) {
  return {config, executor.allocate({Weights::flat_size(config)}, dtype)};
}

Weights allocate_weights(const Executor& executor, const Config& config, DType dtype) {
  Weights weights = allocate_flat(executor, config, dtype);
  if (dtype == DType::kF32) return weights;
  for (Tensor* tensor : weights.norm_tensors())
    *tensor = executor.allocate(tensor->shape(), DType::kF32);
  return weights;
}

Weights upload_weights(const Executor& executor, Weights host, DType dtype) {
  Weights weights = allocate_weights(executor, host.config, dtype);
  if (executor.options().dry) return weights;
  executor.backend().upload(host.flat, weights.flat);
  const std::vector<Tensor*> on_host = host.norm_tensors();
  auto next = on_host.begin();
  for (const Tensor* tensor : weights.norm_tensors()) executor.backend().upload(**next++, *tensor);
  return weights;
}

Weights host_weights(const Config& config) {
  return {config, host_tensor({Weights::flat_size(config)})};
}

float initial_deviation(Role role, const Config& config) {
  constexpr float kDeviation = 0.02F;
  if (role == Role::kNormScale || role == Role::kBias) return 0;
  // 2L branches add into the residual stream, so each starts smaller by √(2L).
  return role == Role::kResidualMatrix
             ? kDeviation * (1 / std::sqrt(2 * static_cast<float>(config.layers)))
             : kDeviation;
}

Weights fresh_weights(const Config& config, uint64_t seed) {
  Weights weights = host_weights(config);
  uint64_t site = 0;
  for (const Parameter& parameter : weights.parameters) {
    auto* values = parameter.tensor.as<float>();
    const Random random(seed, Purpose::kInit, 0, site++);
    if (parameter.role == Role::kNormScale) std::fill_n(values, parameter.tensor.size(), 1.0F);
    if (const float deviation = initial_deviation(parameter.role, config); deviation > 0)
      fill_normal(values, parameter.tensor.size(), deviation, random);
  }
  return weights;
}

Tensor decay_flags(const Weights& weights) {
  Tensor flags = host_tensor({weights.flat.size() / kParameterGranule}, DType::kU8);
  for (const Parameter& parameter : weights.parameters) {
    std::fill_n(flags.as<uint8_t>() + parameter.offset / kParameterGranule,
                ceil_div(parameter.tensor.size(), kParameterGranule), parameter.decays() ? 1 : 0);
  }
  return flags;
}

}  // namespace kiln
