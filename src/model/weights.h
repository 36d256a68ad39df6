#pragma once

#include <string>
#include <vector>

#include "model/config.h"
#include "ops/ops.h"

namespace kiln {

enum class Role : uint8_t {
  kEmbedding,
  kMatrix,
  kResidualMatrix,  ///< Writes into the residual stream.
  kNormScale,
  kBias,
};

struct Parameter {
  std::string name;  ///< Hugging Face's, without the prefix.
  Tensor tensor;     ///< Without padding. Matrices are (outputs, inputs).
  Role role;
  int64_t offset;  ///< In the flat buffer, in elements.

  [[nodiscard]] bool is_linear_weight() const {
    return role == Role::kMatrix || role == Role::kResidualMatrix;
  }
  [[nodiscard]] bool decays() const { return role == Role::kEmbedding || is_linear_weight(); }
};

/// Named views of one flat buffer. Gradients and optimizer state share the layout: the embeddings,
/// then all vectors, then the blocks' matrices by layer. The gaps between parameters hold zeros.
struct Weights {
  /// LayerNorm's parameters are used in fp32 whatever the working precision. A scale near 1 has few
  /// bits left in bf16, and its error is the same for every token, so it does not average out. So
  /// the blocks take them from `fp32_vectors`, a copy of that part of the buffer, if it is given.
  Weights(const Config& model_config, const Tensor& buffer, const Tensor& fp32_vectors = {});

  /// Names, shapes and offsets, with no memory behind them.
  [[nodiscard]] static Weights layout_of(const Config& config);
  /// The elements of the flat buffer.
  [[nodiscard]] static int64_t flat_size(const Config& config);

  /// Has the blocks train in FP8, with what `allocate_scales` gave.
  void use_scales(const Scales& all);

  Config config;
  Tensor flat;
  Span vectors, matrices;  ///< In the flat buffer.
  Tensor wte, wpe;
  std::vector<Block> blocks;
  Affine lnf;
  std::vector<Parameter> parameters;
};

/// How many scales training in FP8 keeps.
[[nodiscard]] int64_t scale_count(const Config& config);
/// Uninitialised.
[[nodiscard]] Scales allocate_scales(const Executor& executor, const Config& config);

/// An uninitialised flat buffer on the executor's device, as for gradients.
[[nodiscard]] Weights allocate_flat(const Executor& executor, const Config& config, DType dtype);
/// A copy of host weights, for running the model. A dry run only takes the memory.
[[nodiscard]] Weights upload_weights(const Executor& executor, const Weights& host, DType dtype);
/// Zeroed fp32 weights on the host.
[[nodiscard]] Weights host_weights(const Config& config);
/// Of the normal values that GPT-2 starts a parameter with; 0 for one that starts constant.
[[nodiscard]] float initial_deviation(Role role, const Config& config);
/// GPT-2's initialisation, in fp32 on the host.
[[nodiscard]] Weights fresh_weights(const Config& config, uint64_t seed);
/// A host tensor with one byte for each granule of the flat buffer: 1 where weight decay applies.
[[nodiscard]] Tensor decay_flags(const Weights& weights);

}  // namespace kiln
