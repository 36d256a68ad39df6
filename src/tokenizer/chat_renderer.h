#pragma once

#include <ctime>

#include "tokenizer/jinja/parser.h"
#include "tokenizer/messages.h"
#include "tokenizer/tokenizer.h"

namespace kiln {

/// All that a template is given.
struct Chat {
  std::span<const Message> messages;
  jinja::Value tools{}, variables{};

  [[nodiscard]] Chat with(std::span<const Message> others) const {
    return {others, tools, variables};
  }
  [[nodiscard]] Chat first(std::size_t count) const { return with(messages.first(count)); }
};

/// The text of a template's file, without a byte-order mark.
[[nodiscard]] std::string read_template_file(const Path& file);

/// Runs a chat template with the variables that Transformers gives it. The text's origins are those
/// of origins.h. Threads may share one.
class ChatRenderer {
 public:
  /// The arguments are those of ChatTemplate.
  ChatRenderer(const Tokenizer& tokenizer, const std::optional<Path>& file,
               const std::string& date);

  [[nodiscard]] jinja::Text render(const Chat& chat, bool add_generation_prompt) const;
  /// The text that generation continues. It is checked to be complete.
  [[nodiscard]] jinja::Text prompt(const Chat& chat) const;
  /// Rejects a chat if `text`, which it was rendered as, lacks its tools, its calls, or a message
  /// that is not the assistant's.
  void check_complete(const Chat& chat, const jinja::Text& text) const;
  [[noreturn]] void refuse_to_leave_out(std::string_view part) const;

  /// Whether the template's source has this text.
  [[nodiscard]] bool mentions(std::string_view text) const;
  [[nodiscard]] bool writes_tools() const { return mentions("tools"); }
  /// For messages.
  [[nodiscard]] const std::string& name() const { return name_; }

 private:
  struct Parsed {
    jinja::Node root;
    std::string source;
  };

  [[nodiscard]] Parsed parsed(const std::string& source) const;
  [[nodiscard]] const Parsed& template_for(const jinja::Value& tools) const;
  [[nodiscard]] jinja::Text run(const Chat& chat, std::vector<jinja::Value> messages,
                                bool add_generation_prompt) const;
  /// Whether the template would print ordinary text in the place of the chat's first message.
  [[nodiscard]] bool writes_system_prompt(const Chat& chat) const;

  std::string name_;
  std::tm date_;
  jinja::Value special_tokens_;
  /// `tools` in a chat that has none: an empty list if the template loops over it unguarded.
  jinja::Value no_tools_ = jinja::Value::none();
  std::vector<Parsed> templates_;  ///< The usual one, and then any that is for chats with tools.
};

}  // namespace kiln
