#pragma once

#include "tokenizer/jinja/text.h"
#include "tokenizer/tokenizer.h"

namespace kiln {

enum class TrainOn : uint8_t { kAssistant, kAll };

struct Example {
  std::vector<int32_t> ids;
  std::vector<uint8_t> scored;  ///< 1 where that token is a target.
};

/// The bytes [begin, end) of a text.
struct TextSpan {
  std::size_t begin, end;
};

/// Whose text can spell a special token. In all other text, its name is plain characters.
enum class Speller : uint8_t { kTemplate, kTemplateOrAssistant, kAnyone };

/// Encodes what a template wrote, so that no message can forge the tokens that give a chat its
/// structure. Each thread needs its own copy.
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
  /// Takes a speller for each id. Until then, only the template can spell special tokens.
  void set_spellers(std::vector<Speller> spellers);

  [[nodiscard]] Pieces split(const jinja::Text& text) const;
  /// A token is scored if it overlaps one of the spans, which must be in order. `opening` is
  /// the place of the text's first byte.
  [[nodiscard]] Example encode(std::string_view text, const Pieces& pieces,
                               std::span<const TextSpan> scored,
                               TextPlace opening = TextPlace::kStart);

 private:
  struct Matcher;

  [[nodiscard]] Pieces split_at_all_tokens(std::string_view text) const;
  [[nodiscard]] bool may_spell(jinja::Origin origin, int32_t id) const;
  [[nodiscard]] std::vector<int32_t> encode_stretch(std::string_view text, TextSpan stretch,
                                                    TextPlace place);
  void append_stretch(std::string_view text, TextSpan stretch, TextPlace place,
                      std::span<const TextSpan> scored, Example& example);

  Tokenizer tokenizer_;
  std::shared_ptr<const Matcher> matcher_;
  std::shared_ptr<const std::vector<Speller>> spellers_;
  WordEncoder words_;
};

}  // namespace kiln
