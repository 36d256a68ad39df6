#pragma once

#include <map>
#include "model/parameter_table.h"

namespace kiln {

/// Gives one parameter as a host tensor of its shape, in fp32 or bf16. Callers do not write to it.
using ParameterReader = std::function<Tensor(const Parameter&)>;

/// What a folder holds beside the text model, such as a vision tower and its processor's settings.
/// kiln computes nothing with these, and saves them as they came.
struct OtherParts {
  struct RawTensor {
    std::string name, dtype;  ///< As safetensors spells them.
    std::vector<int64_t> extents;
    Tensor bytes;
  };
  std::vector<RawTensor> tensors{};
  std::map<std::string, std::string> files{};
};

/// A model whose tensors are read, drawn or downloaded one at a time, so that the host never needs
/// room for all of them.
struct WeightSource {
  Config config;
  ParameterReader read{};
  std::string hf_config{};  ///< The config.json that it came with, whose other fields a save keeps.
  bool is_bf16 = false;  ///< Its matrices and embeddings, other than an adapter's, are stored so.
  OtherParts others{};
};

/// Of the normal values that a parameter starts with; 0 for one that starts constant.
[[nodiscard]] float initial_deviation(Role role, const Config& config);
/// A parameter's starting values if these are constant, or else zeros.
[[nodiscard]] Tensor constant_start(const Parameter& parameter);
/// As in PEFT, B is zero, so that the model starts as its base, and A is uniform within ±1/√inputs.
[[nodiscard]] Tensor fresh_adapter(const Parameter& parameter, uint64_t seed);
/// GPT-2's initialisation, which serves all families.
[[nodiscard]] WeightSource fresh_weights(const Config& config, uint64_t seed);

/// The head and the matrices that write to the residual stream are zero, so that each block starts
/// as the identity and each token as equally likely. The others keep the scale of their inputs.
[[nodiscard]] WeightSource zero_initialised(const Config& config, uint64_t seed);

/// The same model with more tokens, or without its last ones. Each new row is the mean of the old
/// ones, so that a new token starts out unremarkable, and the old ones' probabilities hardly
/// change.
[[nodiscard]] WeightSource with_vocab(WeightSource source, int64_t vocab);

/// A copy of a host table in fp32, in which `rows` have replaced those of these tokens.
[[nodiscard]] Tensor with_rows(const Tensor& table, std::span<const int32_t> tokens,
                               const Tensor& rows);
/// The same model, whose `token_rows` start as they are in its embedding and its head.
[[nodiscard]] WeightSource with_token_rows_from_tables(WeightSource source);

/// matrix + scale · b · a, for host tensors, in fp32. All three may be stacks of experts.
[[nodiscard]] Tensor plus_low_rank(const Tensor& matrix, float scale, const Tensor& b,
                                   const Tensor& a);
/// The model without adapters that gives the same results: each W becomes W + scale · B · A, in
/// fp32.
[[nodiscard]] WeightSource merged(const WeightSource& adapted);

/// All of a small model's tensors on the host, in fp32, for checks that change or compare them.
class HostWeights {
 public:
  HostWeights(const WeightSource& source);

  /// It shares the tensors, and so sees later changes to them.
  operator WeightSource() const;
  [[nodiscard]] const Tensor& operator[](const Parameter& parameter) const {
    return tensors_.at(parameter.index);
  }
  /// By `Parameter::name`.
  [[nodiscard]] const Tensor& operator[](std::string_view name) const;
  [[nodiscard]] const Config& config() const { return table_.config; }
  [[nodiscard]] const std::vector<Parameter>& parameters() const { return table_.parameters; }

 private:
  ParameterTable table_;
  std::vector<Tensor> tensors_;
};

}  // namespace kiln
