#pragma once

#include <optional>

#include "formats/hub.h"
#include "model/weights.h"

namespace kiln {

/// What a --model SPEC names: a preset, a shape, an llm.c file, a Hugging Face folder or id, or a
/// run directory. Only `weights` draws, reads or downloads the parameters.
class ModelSource {
 public:
  explicit ModelSource(std::string spec);

  /// Serves a shape that names no vocabulary.
  void set_default_vocab(int64_t vocab);

  [[nodiscard]] const Config& config() const { return config_; }
  [[nodiscard]] bool is_fresh() const { return path_.empty(); }
  /// In fp32 on the host. The seed matters only for a fresh model.
  [[nodiscard]] Weights weights(uint64_t seed) const;
  /// The tokenizer that was saved with the model, if any.
  [[nodiscard]] std::optional<Tokenizer> tokenizer() const;

 private:
  void open_folder();
  void download_weights(const HubRepo& hub) const;

  std::string spec_;
  Config config_;
  Path path_;
  std::optional<HubRepo> hub_;
};

/// Rejects host weights that are not all finite, under the name `source`.
void check_finite(const Weights& weights, const std::string& source);

}  // namespace kiln
