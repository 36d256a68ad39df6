#pragma once

#include <functional>
#include <optional>

#include "data/input.h"

namespace kiln {

/// Returns the last place in `text`, from `from` on, where it can be cut without changing any
/// token, or 0 if there is none.
using CutFinder = std::function<std::size_t(std::string_view text, std::size_t from)>;

/// Rejects text that is not UTF-8 or has a NUL, naming its line. `advice` ends the message.
void check_text(std::string_view text, const std::string& source, int64_t first_line,
                std::string_view advice = {});

/// Rejects text with a word too long to encode, since that takes about 18 bytes of memory for each
/// of its bytes. Returns the place up to which the words are known to be short enough.
std::size_t check_word_lengths(std::string_view text, std::string_view place);

/// A stretch of a plain text.
struct TextPiece {
  std::string bytes;
  std::string source;
  int64_t first_line = 1;
  bool is_first = true;
  bool is_last = true;

  /// Rejects anything but UTF-8 with its line, and turns CRLF into LF.
  void clean();
};

/// Cuts a plain text into pieces that can be encoded apart, and holds about one at a time.
class TextReader {
 public:
  /// Cuts only before white space.
  TextReader(const Path& path, const TextOptions& options);
  /// Unless the options say `raw`, the input must have passed through `as_utf8`.
  TextReader(std::shared_ptr<Input> input, const TextOptions& options, CutFinder find_cut);

  /// Nothing at the end.
  [[nodiscard]] std::optional<TextPiece> next();

 private:
  std::shared_ptr<Input> input_;
  bool raw_;
  bool limits_words_;
  CutFinder find_cut_;
  int64_t line_ = 1;
  bool is_first_ = true;
};

}  // namespace kiln
