#pragma once

#include "tokenizer/jinja/text.h"
#include "tokenizer/tokenizer.h"

namespace kiln {

struct Example {
  std::vector<int32_t> ids;
  std::vector<uint8_t> scored;  ///< 1 where that token is a target.
};

/// The bytes [begin, end) of a text.
struct TextSpan {
  std::size_t begin, end;
};

/// Encodes what a template wrote. A special token counts only if the template wrote all of it, so
/// that a message which spells one stays text. Each thread needs its own copy.
class ChatEncoder {
 public:
  struct Found {
    TextSpan span;
    int32_t id;
  };
  /// A text, cut at its added tokens.
  struct Pieces {
    std::vector<Found> tokens;
    std::vector<TextSpan> stretches;  ///< Without the white space that a token takes.
  };

  explicit ChatEncoder(Tokenizer tokenizer);

  [[nodiscard]] Pieces split(const jinja::Text& text) const;
  /// A token is scored if it overlaps one of the spans, which must be in order.
  [[nodiscard]] Example encode(std::string_view text, const Pieces& pieces,
                               std::span<const TextSpan> scored);

 private:
  struct Matcher;

  [[nodiscard]] Pieces split_at_all_tokens(std::string_view text) const;
  [[nodiscard]] std::vector<int32_t> encode_stretch(std::string_view text, TextSpan stretch);
  void append_stretch(std::string_view text, TextSpan stretch, std::span<const TextSpan> scored,
                      Example& example);

  Tokenizer tokenizer_;
  std::shared_ptr<const Matcher> matcher_;
  WordEncoder words_;
};

}  // namespace kiln
