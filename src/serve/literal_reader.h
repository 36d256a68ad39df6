#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace kiln::serve {

/// Reads the parts of a tool call from the start of a text, with any white space between them. It
/// throws an InputError at the first thing that does not fit. Nothing is evaluated.
class LiteralReader {
 public:
  /// An object's keys in their order, each with its value as JSON text.
  using Members = std::vector<std::pair<std::string, std::string>>;

  explicit LiteralReader(std::string_view text) : rest_(text) {}

  [[nodiscard]] std::string_view rest() const { return rest_; }
  /// Takes `mark` if it comes next.
  bool accept(std::string_view mark);
  void expect(std::string_view mark);
  /// Takes all up to and including `mark`, and returns what came before it, with its white space.
  std::string_view until(std::string_view mark);

  /// Takes a value as JSON, Python or Gemma 4 writes it, and returns it as JSON text. Numbers keep
  /// their digits, and objects their order.
  std::string value();
  /// Takes `key separator value` pairs with commas between them, and then `close`.
  Members members(std::string_view separator, std::string_view close);

 private:
  /// A string, or else a bare word, as JSON text. A word is quoted if `is_key` or a colon follows.
  std::string scalar(bool is_key);
  std::string string_until(char quote);

  std::string_view rest_;
};

[[nodiscard]] std::string object_text(const LiteralReader::Members& members);

}  // namespace kiln::serve
