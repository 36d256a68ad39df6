#pragma once

// Goes through the scored turns of a chat, each as its generation prompt and its answer.

#include "tokenizer/answers.h"

namespace kiln {

struct Turn {
  /// The prompt and then the answer. If the prompt starts with all of the turn before, the text
  /// starts only at that turn's stop token.
  jinja::Text text;
  bool continues = false;
  std::size_t news = 0;    ///< Where the messages begin that no earlier turn has had.
  std::size_t answer = 0;  ///< Where the answer begins.
};

class TurnReader {
 public:
  /// The arguments must outlive the reader.
  TurnReader(const Chat& chat, const ChatRenderer& renderer, const TurnFormat& format,
             const ChatEncoder& encoder);

  /// Nothing after the last scored turn.
  [[nodiscard]] std::optional<Turn> next();
  /// What the template writes for the whole chat, as a turn with no answer after those so far.
  [[nodiscard]] Turn rest() const;
  /// Whether messages follow the turns so far.
  [[nodiscard]] bool has_more_messages() const { return done_ < chat_.messages.size(); }

 private:
  /// The template's own bytes in a turn, with one symbol for each run of a message's.
  struct Outline {
    std::u32string symbols;
    std::size_t answer;  ///< The index of the answer's first symbol.
    std::size_t messages, stop_bytes;
  };

  [[nodiscard]] Turn turn_of(const jinja::Text& text, std::size_t answer) const;
  [[nodiscard]] std::optional<Turn> by_rendering(std::size_t number);
  [[nodiscard]] char32_t symbol_at(std::size_t at) const;
  [[nodiscard]] std::size_t after_symbol(std::size_t at) const;
  void remember_outline(std::size_t number, std::size_t answer, std::size_t end,
                        std::size_t stop_bytes);
  [[nodiscard]] std::optional<Turn> by_outline(std::size_t number, const Outline& outline);

  const Chat& chat_;
  const ChatRenderer& renderer_;
  const TurnFormat& format_;
  const ChatEncoder& encoder_;
  jinja::Text whole_;
  std::vector<std::size_t> numbers_;  ///< Of the messages that are still to come, the next last.
  std::vector<Outline> outlines_;
  std::size_t rendered_ = 0;  ///< How many turns have been found by rendering.
  // The members below describe the latest turn.
  std::size_t done_ = 0;  ///< Its message's number.
  std::string text_;      ///< Its prompt and its answer.
  std::size_t stop_bytes_ = 0;
  bool is_in_whole_ = true;  ///< Whether `whole_` starts with `text_`.
};

}  // namespace kiln
