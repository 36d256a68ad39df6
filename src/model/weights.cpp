#include "model/weights.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "core/host_tensor.h"

namespace kiln {
namespace {

constexpr std::array kLayersOfBlock{&Block::ln1, &Block::qkv, &Block::proj,
                                    &Block::ln2, &Block::up,  &Block::down};

int64_t padded(int64_t elements) { return round_up(elements, kParameterGranule); }

}  // namespace

Weights::Weights(const Config& model_config, const Tensor& buffer, const Tensor& fp32_vectors)
    : config(model_config) {
  const int64_t c = config.channels;
  // A block has six vectors of C, and the biases of qkv and up. The final LayerNorm has two.
  const int64_t of_block = 6 * padded(c) + padded(3 * c) + padded(4 * c);
  Span embeddings;
  vectors.first = padded(config.padded_vocab() * c) + padded(config.context * c);
  matrices.first = vectors.first + config.layers * of_block + 2 * padded(c);

  const auto place = [&](std::string name, const Shape& shape, Role role) {
    Span& by_rank = shape.rank() == 1 ? vectors : matrices;
    Span& part = role == Role::kEmbedding ? embeddings : by_rank;
    Tensor tensor = buffer.slice(part.end(), shape.size()).reshape(shape);
    parameters.push_back({std::move(name), tensor, role, part.end()});
    part.count += padded(shape.size());
    return tensor;
  };
  const auto place_in_fp32 = [&](std::string name, Role role) {
    const int64_t at = vectors.count;
    const Tensor tensor = place(std::move(name), {c}, role);
    return fp32_vectors ? fp32_vectors.slice(at, c) : tensor;
  };
  const auto norm = [&](const std::string& name) {
    return Affine{place_in_fp32(name + ".weight", Role::kNormScale),
                  place_in_fp32(name + ".bias", Role::kBias)};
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
  flat = buffer.slice(0, matrices.end());
}

Weights Weights::layout_of(const Config& config) {
  return {config, Arena().allocate({int64_t{1} << 56}, DType::kU8)};
}

int64_t Weights::flat_size(const Config& config) { return layout_of(config).flat.size(); }

void Weights::use_scales(const Scales& all) {
  int64_t next = 0;
  for (Block& block : blocks) {
    for (const auto layer : kLayersOfBlock)
      (block.*layer).fp8 = all.slice(Affine::kSites * next++, Affine::kSites);
  }
}

int64_t scale_count(const Config& config) {
  return config.layers * std::ssize(kLayersOfBlock) * Affine::kSites;
}

Scales allocate_scales(const Executor& executor, const Config& config) {
  return {executor.allocate({scale_count(config), kScaleFloats}, DType::kF32),
          executor.allocate({scale_count(config)}, DType::kF32)};
}

Weights allocate_flat(const Executor& executor, const Config& config, DType dtype) {
  return {config, executor.allocate({Weights::flat_size(config)}, dtype)};
}

Weights upload_weights(const Executor& executor, const Weights& host, DType dtype) {
  const Tensor flat = executor.allocate(host.flat.shape(), dtype);
  const Tensor vectors =
      dtype == DType::kF32 ? Tensor() : executor.allocate({host.vectors.count}, DType::kF32);
  if (!executor.options().dry) {
    executor.backend().upload(host.flat, flat);
    if (vectors)
      executor.backend().upload(host.flat.slice(host.vectors.first, host.vectors.count), vectors);
  }
  return {host.config, flat, vectors};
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
