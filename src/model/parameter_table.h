#pragma once

#include <functional>
#include <string>
#include <vector>

#include "kiln/tensor.h"
#include "model/config.h"

namespace kiln {

enum class Role : uint8_t {
  kEmbedding,  ///< A table, or the matrix that makes the layers' own embeddings.
  kHead,       ///< An output head that is not tied to the embedding.
  kMatrix,
  kResidualMatrix,  ///< Writes into the residual stream.
  kRouter,  ///< A small matrix whose logits weigh the experts. It is never quantised or adapted.
  kNormScale,
  kBareScale,  ///< A trained factor that belongs to no norm's module.
  kSink,
  kNormOffset,  ///< A norm multiplies by 1 + this.
  kNormBias,
  kBias,
  kConvolution,  ///< (channels, taps)
  kDecayRate,    ///< DeltaNet's A_log.
  kDecayBias,    ///< DeltaNet's dt_bias.
  kConstant,     ///< A stored factor that never trains.
  kLoraA,        ///< (rank, inputs)
  kLoraB,        ///< (outputs, rank)
};

inline constexpr int64_t kNoLayer = -1;

/// One tensor of a model.
struct Parameter {
  int64_t layer = kNoLayer;
  /// The part of the block or the model that it belongs to, such as "qkv". Where a module is made
  /// of several, such as "q", "k" and "v", those lie side by side in memory and act as one matrix.
  std::string module, part;
  Role role = Role::kMatrix;
  Shape shape;              ///< Without padding. Matrices are (outputs, inputs).
  int64_t stored_rows = 0;  ///< The vocabulary's rows are padded with zeros.
  bool trainable = true;
  int64_t index = 0;   ///< In the table.
  int64_t offset = 0;  ///< In the flat buffer of the trainable or of the frozen ones, in elements.
  /// It holds the rows of LoraConfig's `token_rows`, which replace those in the table of its
  /// `part`.
  bool is_token_rows = false;
  /// It is a frozen table that is only looked up, and lies in host memory that the device can read.
  bool is_on_host = false;
  /// If it is not 0, the parameter stacks the matrices, or the biases, of so many experts.
  int64_t experts = 0;

  /// Whether it is the token embedding or the head, with a row for each token.
  [[nodiscard]] bool is_vocabulary() const { return module == "wte" || module == "head"; }
  [[nodiscard]] bool is_bias() const { return role == Role::kBias || role == Role::kNormBias; }
  /// Whether it is one of the vectors that the kernels take in fp32: all but a linear layer's own.
  [[nodiscard]] bool is_used_in_fp32() const;
  /// Whether the files hold it under its own name, and not as a module's weight or bias.
  [[nodiscard]] bool is_bare() const {
    return role == Role::kDecayRate || role == Role::kDecayBias || role == Role::kConstant ||
           role == Role::kBareScale || role == Role::kSink;
  }
  [[nodiscard]] bool is_block_matrix() const {
    return role == Role::kMatrix || role == Role::kResidualMatrix;
  }
  [[nodiscard]] bool is_adapter() const { return role == Role::kLoraA || role == Role::kLoraB; }
  [[nodiscard]] bool decays() const { return shape.rank() == 2 && !is_bias(); }
  [[nodiscard]] Span span() const { return {offset, shape.size()}; }
  [[nodiscard]] int64_t stored_size() const { return shape.size() / shape[0] * stored_rows; }
  /// What follows its module in a name.
  [[nodiscard]] std::string_view suffix() const {
    if (is_adapter()) return role == Role::kLoraA ? ".lora_A.weight" : ".lora_B.weight";
    if (is_token_rows) return ".token_adapter.trainable_tokens_delta";
    if (is_bare()) return "";
    return is_bias() ? ".bias" : ".weight";
  }
  /// kiln's own, such as "blocks.3.q.weight". Each file format maps parameters to its names.
  [[nodiscard]] std::string name() const;
};

/// A flat buffer, as regions that follow each other. The gradients of a region are complete at the
/// same time, so ranks exchange them together. Gaps between parameters hold zeros.
struct Layout {
  static constexpr int64_t kEmbeddings = 0;
  static constexpr int64_t kHead = 1;
  static constexpr int64_t kVectors = 2;     ///< All biases, norms and other small tensors.
  static constexpr int64_t kFirstBlock = 3;  ///< Then each block's matrices and adapters.

  std::vector<Span> regions;

  [[nodiscard]] Span vectors() const { return regions[kVectors]; }
  [[nodiscard]] int64_t size() const { return regions.back().end(); }
  [[nodiscard]] static int64_t region_of(const Parameter& parameter);
};

/// Says which parameters train, of those that LoRA leaves free. It is asked before they have
/// offsets.
using TrainableFilter = std::function<bool(const Parameter&)>;
inline bool all_trainable(const Parameter& /*parameter*/) { return true; }
inline bool all_frozen(const Parameter& /*parameter*/) { return false; }

/// The only list of a model's tensors. Memory, initialisation, weight decay, the optimizers'
/// groups, the ranks' shares, FP8's scales and the files all follow from it.
struct ParameterTable {
  ParameterTable() = default;
  explicit ParameterTable(Config model_config, const TrainableFilter& trains = all_trainable);

  [[nodiscard]] const Layout& layout_of(const Parameter& parameter) const {
    return parameter.trainable ? trainable : frozen;
  }
  /// The embedding or the head that a parameter with `is_token_rows` belongs to.
  [[nodiscard]] const Parameter& table_of(const Parameter& token_rows) const;
  /// The modules that cast to FP8, such as "blocks.3.qkv", in the order of their scales.
  [[nodiscard]] std::vector<std::string> fp8_modules() const;

  Config config;
  /// Adapters come last, so the base's parameters have the same indices with them and without.
  std::vector<Parameter> parameters;
  /// Gradients and the optimizer's state share the first, and do not exist for the second.
  Layout trainable, frozen;
};

/// Such as "blocks.3.qkv", or "head" outside the blocks.
[[nodiscard]] std::string module_name(int64_t layer, std::string_view module);

}  // namespace kiln
