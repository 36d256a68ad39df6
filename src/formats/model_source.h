#pragma once

#include <optional>

#include "formats/hub.h"
#include "model/weight_source.h"

namespace kiln {

/// What a --model SPEC names: a preset, a shape, a config.json, an llm.c file, a Hugging Face
/// folder or id, or a run directory. Making one reads no weights, and downloads only a config.
class ModelSource {
 public:
  explicit ModelSource(std::string spec);

  /// Serves a shape that names no vocabulary.
  void set_default_vocab(int64_t vocab);
  /// Adds rows to the embedding, and to the head. See `with_vocab`.
  void grow_vocab(int64_t vocab);
  /// Downloads the weights of a model on the hub. They may turn out to have a head of their own, so
  /// `config` is final only after this.
  void fetch();

  [[nodiscard]] const Config& config() const { return config_; }
  [[nodiscard]] bool is_fresh() const { return path_.empty(); }
  /// The seed matters only for a fresh model. A tensor that is not finite is rejected when it is
  /// read.
  [[nodiscard]] WeightSource weights(uint64_t seed) const;
  /// The tokenizer that was saved with the model, if any.
  [[nodiscard]] std::optional<Tokenizer> tokenizer() const;

 private:
  void open_folder();
  void open_file();
  [[nodiscard]] WeightSource downloaded(const HubRepo& hub) const;

  std::string spec_;
  Config config_;
  WeightSource
      stored_;  ///< It reads nothing for a fresh model, nor for one that is yet to be fetched.
  Path path_;
  std::optional<HubRepo> hub_;
};

/// The same weights, but one that is not finite is rejected under the name `source`.
[[nodiscard]] WeightSource checked_finite(WeightSource weights, const std::string& source);

}  // namespace kiln
