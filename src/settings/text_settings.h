#pragma once

#include "data/token_stream.h"
#include "formats/model_source.h"
#include "settings/setting.h"

namespace kiln {

/// What the caller needs of a tokenizer. GPT-2's is downloaded only if that calls for it.
enum class TokenizerUse : uint8_t {
  kIds,       ///< Only the size of its vocabulary and its end-of-text id are needed.
  kDecoding,  ///< Turning ids into text is wanted, but offline the ids will do.
  kEncoding,  ///< Text must be turned into ids.
};

/// The use, and what the data says about the tokenizer.
struct TokenizerNeed {
  TokenizerNeed(TokenizerUse wanted) : use(wanted) {}

  TokenizerUse use;
  /// The model's embedding trains, so it can learn a tokenizer other than its own.
  bool may_be_foreign = false;
  Path marked_shard;  ///< The first shard that names its tokenizer, if there is one.
};

/// The use is `kEncoding` if any of the files is text, and `otherwise` if all are token shards.
[[nodiscard]] TokenizerNeed use_for(const std::vector<Path>& files, TokenizerUse otherwise);

/// How text becomes tokens.
struct TextSettings {
  /// It is gpt2, bytes, a hub id, or a tokenizer's file or folder. If empty, the model decides.
  std::string tokenizer{};
  TextOptions reading{};

  /// Loads the tokenizer that `tokenizer` names, which must not be empty.
  [[nodiscard]] Tokenizer named_tokenizer(TokenizerUse use) const;
  /// Loads the named tokenizer, or else the model's own, or else the one that made the shards, or
  /// else one that suits the vocabulary. A shape with no vocabulary takes the tokenizer's. It
  /// comes with the model's own sampling values.
  [[nodiscard]] Tokenizer tokenizer_for(ModelSource& model, const TokenizerNeed& need) const;
};

/// Returns a row for every member that has a flag. The rows refer to `settings`.
[[nodiscard]] SettingsTable table_of(TextSettings& settings);

}  // namespace kiln
