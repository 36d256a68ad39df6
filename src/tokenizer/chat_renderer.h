#pragma once

#include <ctime>

#include "tokenizer/jinja/parser.h"
#include "tokenizer/messages.h"
#include "tokenizer/tokenizer.h"

namespace kiln {

/// The origin of the bytes of the tools' schemas. Those of message i have the origin i + 1.
inline constexpr jinja::Origin kToolsOrigin = jinja::kGenerated - 1;

/// The text of a template's file, without a byte-order mark.
[[nodiscard]] std::string read_template_file(const Path& file);

/// Runs a chat template with the variables that Transformers gives it. Threads may share one.
class ChatRenderer {
 public:
  /// The arguments are those of ChatTemplate.
  ChatRenderer(const Tokenizer& tokenizer, const std::optional<Path>& file,
               const std::string& date);

  [[nodiscard]] jinja::Text render(std::span<const Message> messages, const jinja::Value& tools,
                                   bool add_generation_prompt) const;
  /// Rejects a chat if `text`, which it was rendered as, lacks its tools, calls or questions.
  void check_complete(std::span<const Message> messages, const jinja::Value& tools,
                      const jinja::Text& text) const;

  /// For messages.
  [[nodiscard]] const std::string& name() const { return name_; }

 private:
  struct Parsed {
    jinja::Node root;
    bool reads_tool_calls;
  };

  [[nodiscard]] Parsed parsed(const std::string& source) const;
  [[nodiscard]] const Parsed& template_for(const jinja::Value& tools) const;

  std::string name_;
  std::tm date_;
  jinja::Value special_tokens_;
  std::vector<Parsed> templates_;  ///< The usual one, and then any that is for chats with tools.
};

}  // namespace kiln
