#pragma once

#include <optional>
#include <string>

#include "system/json.h"
#include "tokenizer/tokenizer.h"

namespace kiln {

/// What a model's or an adapter's folder says about text: its tokenizer and its generation config.
class TextFiles {
 public:
  TextFiles() = default;
  /// The files of a checkpoint are read at once, since its run may remove them.
  explicit TextFiles(Path folder);

  /// Nothing if the folder has no tokenizer. One in a format that kiln cannot read is rejected.
  [[nodiscard]] std::optional<Tokenizer> tokenizer() const;
  /// The text of generation_config.json, if there is one.
  [[nodiscard]] const std::optional<std::string>& generation_config() const {
    return generation_config_;
  }
  [[nodiscard]] const Path& folder() const { return folder_; }

 private:
  Path folder_;
  std::optional<Tokenizer> tokenizer_;
  std::optional<std::string> generation_config_;
};

/// The generation_config.json that a tokenizer carries for its model, or an empty object.
[[nodiscard]] ParsedJson generation_config_of(const Tokenizer& tokenizer);

/// True in the generation_config.json of a model that was tuned on plain pairs, and so ends its
/// answer to a plain prompt by itself.
inline constexpr const char* kTunedOnPairsKey = "kiln_tuned_on_pairs";

/// Returns the tokenizer with that key set.
[[nodiscard]] Tokenizer with_tuned_on_pairs(const Tokenizer& tokenizer, bool is_tuned);

/// Returns the tokenizer with the sampling values of these folders, of which the last counts most,
/// in the place of its own.
[[nodiscard]] Tokenizer with_sampling_of(const Tokenizer& tokenizer,
                                         const std::vector<TextFiles>& folders);

}  // namespace kiln
