#pragma once

// The ways in which families of models write a call of a tool.

#include <array>
#include <map>
#include <set>

#include "serve/literal_reader.h"
#include "tokenizer/chat_template.h"

namespace kiln::serve {

struct ToolCall {
  std::string name;
  std::string arguments;  ///< A JSON object, as text.

  bool operator==(const ToolCall&) const = default;
};

/// A tool's schema, and what reading a call needs of it. Qwen3.5 writes the string "1" as it
/// writes 1.
struct ToolParameters {
  std::set<std::string> strings{};     ///< Those that may be a string.
  std::set<std::string> free_texts{};  ///< The strings to which white space at their ends belongs.
  std::set<std::string> nullable{};
  jinja::Value schema{};
  bool is_strict = false;  ///< A call is held to the schema.
};
using OfferedTools = std::map<std::string, ToolParameters>;

/// `tools` is that of `read_tools`. Rejects a tool that has no name.
[[nodiscard]] OfferedTools offered_tools(const jinja::Value& tools);

/// What a template writes around a call's name and arguments.
struct CallSyntax {
  std::string before_name, after_name, after_arguments;
};

struct CallFormat {
  /// A call starts with either of these. The second may be empty, and then does not count.
  std::array<std::string_view, 2> marks;
  /// Reads one call, or one list of them, with its marks.
  void (*read)(LiteralReader& reader, const OfferedTools& tools, std::vector<ToolCall>& calls);
  /// XGrammar's name for the way that it writes arguments, or empty if XGrammar has no such way.
  std::string_view style = "json";
  bool is_whole_answer = false;  ///< A call has nothing before it.

  /// The format in which the template writes a sample call, or null if it is none that kiln reads.
  [[nodiscard]] static const CallFormat* of(const ChatTemplate& chat, const Tokenizer& tokenizer);

  /// For a template of this format, if that has a `style`.
  [[nodiscard]] std::optional<CallSyntax> syntax_in(const ChatTemplate& chat,
                                                    const Tokenizer& tokenizer) const;

  /// Takes the calls at the start of `text` from it. If the text is no call of an offered tool, it
  /// stays as it is, and there are none.
  [[nodiscard]] std::vector<ToolCall> take(std::string_view& text, const OfferedTools& tools) const;
};

[[nodiscard]] std::span<const CallFormat> all_call_formats();

}  // namespace kiln::serve
