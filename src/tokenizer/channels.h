// gpt-oss answers in several messages, each on a channel: its reasoning, its calls and its final
// text.
#pragma once

#include <string>
#include <vector>

namespace kiln {

/// A stretch of one message.
struct ChannelText {
  enum class Kind : uint8_t { kReasoning, kContent, kCall };

  Kind kind = Kind::kContent;
  std::string text{};
  std::string function{};  ///< That a call goes to.
};

/// Takes an answer apart as it arrives. A message is a header, such as `<|channel|>analysis`, then
/// `<|message|>`, its text, and `<|end|>`. The result does not depend on where the pieces end.
class ChannelReader {
 public:
  /// What a template has if its model answers so.
  static constexpr std::string_view kMessageMark = "<|message|>";

  /// Holds back a header, a call, and what may begin a mark. Text that is in no message is content.
  [[nodiscard]] std::vector<ChannelText> push(std::string_view text, bool is_last);

 private:
  bool read_header(bool is_last);

  std::string held_;
  bool is_in_header_ = true;
  ChannelText message_;
};

/// The content of a whole answer, without its reasoning and its calls.
[[nodiscard]] std::string final_text(std::string_view answer);

/// The place of the first `mark`, or else, if the text goes on, of a part of one at its end.
[[nodiscard]] std::size_t find_mark(std::string_view text, std::string_view mark, bool is_last);

}  // namespace kiln
