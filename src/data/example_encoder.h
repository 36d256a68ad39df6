#pragma once

#include "data/example_forms.h"
#include "data/options.h"
#include "tokenizer/pair_encoder.h"

namespace kiln {

/// Encodes conversations by the template or, for a base model, as plain pairs. Each thread needs
/// its own copy.
class ExampleEncoder {
 public:
  ExampleEncoder(const Tokenizer& base, const TextOptions& reading, const ExampleOptions& options,
                 bool has_plain_pairs);

  /// The tokenizer to train and to save with.
  [[nodiscard]] const Tokenizer& tokenizer() const { return tokenizer_; }
  /// The text of all the templates in use. It is empty for plain pairs.
  [[nodiscard]] const std::string& template_source() const { return template_source_; }

  /// A chat gives several if its template rewrites earlier turns, and none if nothing is scored.
  [[nodiscard]] std::vector<Example> encode(const Conversation& conversation);

 private:
  Tokenizer tokenizer_;
  TrainOn train_on_;
  PairEncoder plain_;
  std::optional<ChatTemplate> template_;
  std::string template_source_;
};

}  // namespace kiln
