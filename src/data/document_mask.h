#pragma once

#include "data/token_stream.h"
#include "model/batch.h"
#include "tokenizer/tokenizer.h"

namespace kiln {

/// Keeps the documents that share a row of text from attending to each other.
class DocumentMask {
 public:
  /// Rejects a tokenizer that does not say which tokens lie between documents.
  explicit DocumentMask(const Tokenizer& tokenizer);

  /// Rejects text that holds rendered chats, if their template ends turns with a token that also
  /// lies between documents. The mask would hide each question from its answer.
  void check_against_chats(const TokenStream& text, const Tokenizer& tokenizer) const;

  /// Adds positions and sequence starts to host rows of tokens and targets. A document begins at
  /// its start token, or after an end token. The last token of one still has the next as its
  /// target, which is how the model learns to stop.
  [[nodiscard]] Batch applied_to(Batch rows) const;

 private:
  int32_t start_;
  std::optional<int32_t> end_;
};

}  // namespace kiln
