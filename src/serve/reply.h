#pragma once

#include "serve/tool_calls.h"
#include "tokenizer/channels.h"
#include "tokenizer/reasoning.h"

namespace kiln::serve {

/// What the answers to one chat may have beside their content.
struct ReplyFormat {
  const ReasoningMarks* reasoning = nullptr;
  bool starts_in_reasoning = false;  ///< The prompt has opened the block.
  const CallFormat* calls = nullptr;
  OfferedTools tools{};
  bool takes_one_call = false;  ///< Any after the first are dropped.
  bool has_channels = false;    ///< The answer is as channels.h describes.

  /// With reasoning as the template has it after `prompt`, and no calls.
  [[nodiscard]] static ReplyFormat after(std::span<const int32_t> prompt, const ChatTemplate& chat,
                                         const Tokenizer& tokenizer);
};

struct ReplyPart {
  std::string reasoning{}, content{};
  std::vector<ToolCall> calls{};
};

/// Splits an assistant's text into reasoning, content and calls as it arrives. The result does not
/// depend on where the pieces end. It drops the white space around the reasoning and before a call.
class ReplySplitter {
 public:
  /// The format must outlive it.
  explicit ReplySplitter(const ReplyFormat& format);

  /// Holds back what may begin a mark. All from the first call on comes with the last piece.
  [[nodiscard]] ReplyPart push(std::string_view text, bool is_last);

 private:
  enum class Place : uint8_t { kStart, kReasoning, kContent, kCalls };

  ReplyPart read_channels(std::string_view text, bool is_last);
  void read_start(bool is_last);
  void read_reasoning(bool is_last, ReplyPart& part);
  void read_content(bool is_last, ReplyPart& part);
  void read_calls(ReplyPart& part);
  /// Where the first call may start in `text`, or npos.
  [[nodiscard]] std::size_t find_call(std::string_view text, bool is_last) const;
  /// Takes so many bytes of `held_`, without the white space that follows a mark.
  std::string release(std::size_t count);

  const ReplyFormat* format_;
  Place place_;
  std::string held_;
  bool follows_mark_;
  bool has_content_ = false;
  ChannelReader channels_;
  bool has_call_ = false;
};

}  // namespace kiln::serve
