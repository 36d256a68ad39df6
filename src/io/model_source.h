#pragma once

#include <optional>

#include "io/tokenizer.h"
#include "model/weights.h"

namespace kiln {

/// What a --model SPEC names: a preset, a shape, an llm.c file, a Hugging Face folder or a run
/// directory. Making one is quick, and only `weights` reads or draws the parameters.
class ModelSource {
 public:
  /// `default_vocab` serves a shape that names none.
  explicit ModelSource(const std::string& spec, int64_t default_vocab = kGpt2Vocab);

  [[nodiscard]] const Config& config() const { return config_; }
  [[nodiscard]] bool is_fresh() const { return path_.empty(); }
  /// In fp32 on the host. The seed matters only for a fresh model.
  [[nodiscard]] Weights weights(uint64_t seed) const;
  /// The tokenizer that was saved with the model, if any.
  [[nodiscard]] std::optional<Tokenizer> tokenizer() const;

 private:
  Config config_;
  Path path_;
};

}  // namespace kiln
