#pragma once

#include "infer/grammar.h"
#include "serve/reply.h"
#include "system/json.h"

namespace kiln::serve {

/// What a request demands of its answers, after any reasoning.
struct Demands {
  std::optional<Json> schema{};  ///< Of the content, as `checked_schema` leaves it.
  bool must_call = false;
  std::string tool{};  ///< The one that must be called, or empty for any.
  bool all_are_strict = false;
};

/// Reads `response_format` and `tool_choice`.
[[nodiscard]] Demands read_demands(const jinja::Value& request);

/// The grammar for answers that meet the demands and whose calls of strict tools fit their schemas,
/// or nothing if any answer does. `syntax` is that of the reply's calls.
[[nodiscard]] std::optional<GrammarSource> answer_grammar(
    const Demands& demands, const ReplyFormat& reply, const std::optional<CallSyntax>& syntax = {});

}  // namespace kiln::serve
