#pragma once

#include <string>
#include <vector>

#include "model/config.h"
#include "ops/ops.h"

namespace kiln {

struct Block {
  Affine ln1, qkv, proj, ln2, up, down;
};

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

/// Named views of one flat, layer-ordered buffer. Gradients and optimizer state share the layout.
/// The gaps between parameters hold zeros.
struct Weights {
  Weights(const Config& model_config, const Tensor& buffer);

  /// Names, shapes and offsets, with no memory behind them.
  [[nodiscard]] static Weights layout_of(const Config& config);
  /// The elements of the flat buffer.
  [[nodiscard]] static int64_t flat_size(const Config& config);

  /// LayerNorm's parameters are used in fp32 whatever the working precision. A scale near 1 has few
  /// bits left in bf16, and its error is the same for every token, so it does not average out.
  /// This points them at another buffer's.
  void use_norms_of(Weights fp32);
  [[nodiscard]] std::vector<Tensor*> norm_tensors();

  Config config;
  Tensor flat;
  Tensor wte, wpe;
  std::vector<Block> blocks;
  Affine lnf;
  std::vector<Parameter> parameters;
};

/// An uninitialised flat buffer on the executor's device, as for gradients.
[[nodiscard]] Weights allocate_flat(const Executor& executor, const Config& config, DType dtype);
/// The same with fp32 LayerNorm parameters beside it, for running the model.
[[nodiscard]] Weights allocate_weights(const Executor& executor, const Config& config, DType dtype);
/// Such a copy of host weights. A dry run only takes the memory.
[[nodiscard]] Weights upload_weights(const Executor& executor, Weights host, DType dtype);
/// Zeroed fp32 weights on the host.
[[nodiscard]] Weights host_weights(const Config& config);
/// Of the normal values that GPT-2 starts a parameter with; 0 for one that starts constant.
[[nodiscard]] float initial_deviation(Role role, const Config& config);
/// GPT-2's initialisation, in fp32 on the host.
[[nodiscard]] Weights fresh_weights(const Config& config, uint64_t seed);
/// A host tensor with one byte for each granule of the flat buffer: 1 where weight decay applies.
[[nodiscard]] Tensor decay_flags(const Weights& weights);

}  // namespace kiln
