#pragma once

#include "cli/command.h"
#include "data/token_stream.h"
#include "formats/model_source.h"

namespace kiln::cli {

inline constexpr const char* kDataHelp =
    "Text, JSON Lines and token shards, as files, folders or globs; - is standard input";

/// How much a command asks of its tokenizer. GPT-2's is fetched only if it is needed.
enum class TokenizerUse : uint8_t {
  kIds,
  kSpelling,  ///< Wanted, but ids will do.
  kEncoding,
};

/// `otherwise`, unless there is text among the files.
[[nodiscard]] TokenizerUse use_for(const std::vector<Path>& files, TokenizerUse otherwise);

/// Flags that say how text becomes tokens.
struct TextFlags {
  std::string tokenizer;
  std::string format = "auto";
  TextOptions reading;

  void declare(Command& command);
  void declare_tokenizer(Command& command);

  [[nodiscard]] TextOptions options() const;
  /// The one that --tokenizer names, which must have been given.
  [[nodiscard]] Tokenizer named_tokenizer(TokenizerUse use) const;
  /// That one, or else the one that suits the model. A shape with no vocabulary takes its size.
  [[nodiscard]] Tokenizer tokenizer_for(ModelSource& model, TokenizerUse use) const;
};

}  // namespace kiln::cli
