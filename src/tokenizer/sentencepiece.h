#pragma once

#include <string_view>

#include "system/json.h"

namespace kiln {

struct SentencePieceModel {
  /// A tokenizer.json with no post-processor. Like SentencePiece, it puts a space before each
  /// stretch of text if the model asks for that.
  ParsedJson json;
  bool removes_extra_spaces;  ///< The model asks for it, and `json` does not do it.
};

/// Reads the bytes of SentencePiece's tokenizer.model. A model that is no BPE, or that has rules of
/// normalization, is refused under the name `source`.
[[nodiscard]] SentencePieceModel read_sentencepiece(std::string_view bytes,
                                                    const std::string& source);

}  // namespace kiln
