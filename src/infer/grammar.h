#pragma once

#include <functional>
#include "infer/token_constraint.h"
#include "tokenizer/tokenizer.h"

namespace kiln {

/// The form that an answer must have.
struct GrammarSource {
  std::string structural_tag;  ///< In XGrammar's JSON.
  /// Some of its strings are not JSON's, and may have tabs and other control characters.
  bool has_raw_strings = false;
};

/// As `CompletionRequest::constraint`.
using ConstraintFactory = std::function<std::unique_ptr<TokenConstraint>()>;

/// Turns grammars into masks for one tokenizer, and keeps the latest. Threads may share it.
class GrammarCompiler {
 public:
  /// `vet` is given each grammar before it is compiled, and may throw. Compiling cannot be
  /// interrupted, and its time grows much faster than a schema does.
  GrammarCompiler(Tokenizer tokenizer, std::vector<int32_t> stop_tokens,
                  std::function<void(const std::string&)> vet = {});

  /// An answer can end, with a stop token, only where the grammar is complete. Rejects a grammar
  /// that XGrammar cannot follow exactly.
  [[nodiscard]] ConstraintFactory compile(const GrammarSource& source) const;

 private:
  struct State;

  std::shared_ptr<State> state_;
};

}  // namespace kiln
