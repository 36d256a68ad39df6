#pragma once

#include <functional>
#include <optional>

#include "data/input.h"

namespace kiln {

enum class TextFormat : uint8_t { kAuto, kPlain, kJsonLines };

struct TextOptions {
  TextFormat format = TextFormat::kAuto;
  std::string field = "text";   ///< Of each JSON line.
  bool raw = false;             ///< Take plain text's bytes as they are, unchecked.
  bool special_tokens = false;  ///< Read `<|endoftext|>` as that token.
};

/// Whole words of a plain text, or whole lines of JSON Lines.
struct TextPiece {
  std::string bytes;
  std::string source;
  int64_t first_line = 1;
  bool is_first = true;
  bool is_json = false;

  /// Rejects anything but UTF-8 with its line, and turns CRLF into LF.
  void clean();
  /// Calls `body` with each line that is not blank, and with "file, line N". Each must be in
  /// braces.
  void for_each_line(const std::function<void(std::string_view, const std::string&)>& body) const;
};

/// Cuts a file into pieces that can be worked on apart, and holds only about one at a time.
class TextReader {
 public:
  /// With `only_at_spaces`, no run of visible characters is cut.
  TextReader(const Path& path, const TextOptions& options, bool only_at_spaces = true);

  /// Nothing at the end.
  [[nodiscard]] std::optional<TextPiece> next();
  [[nodiscard]] int64_t stored_bytes_read() const { return input_->stored_bytes_read(); }

 private:
  bool read_more();
  [[nodiscard]] bool opens_as_json_lines(const std::string& field);
  [[nodiscard]] std::size_t last_cut(std::size_t from) const;

  bool raw_;
  bool only_at_spaces_;
  std::unique_ptr<Input> input_;
  bool ended_ = false;
  TextPiece unread_;
};

/// The file's own mapped bytes, if it is plain text that cleaning would not change. Otherwise
/// empty.
[[nodiscard]] Tensor map_if_clean(const Path& path, const TextOptions& options);

/// Whether a file in a folder of data is neither text nor tokens: a picture, say.
[[nodiscard]] bool is_foreign(const Path& path);

}  // namespace kiln
