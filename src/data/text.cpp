#include "data/text.h"

#include <algorithm>
#include <utility>

#include "core/check.h"
#include "core/format_bytes.h"
#include "data/file_kind.h"
#include "system/utf8.h"
#include "tokenizer/pretokenizer.h"

namespace kiln {
namespace {

constexpr std::size_t kPieceBytes = 256 << 10;
constexpr std::size_t kLongestWord = 16 << 20;
constexpr std::size_t kLongestPiece = 256 << 20;
constexpr std::string_view kRawAdvice = ", or keep its bytes with --raw";

int64_t count_lines(std::string_view text) { return std::count(text.begin(), text.end(), '\n'); }

std::size_t cut_at_space(std::string_view text, std::size_t from) {
  return last_word_boundary(text, from, true);
}

}  // namespace

void check_text(std::string_view text, const std::string& source, int64_t first_line,
                std::string_view advice) {
  // NUL counts as a fault too: it means a binary file, or UTF-16 with no mark.
  const std::size_t good = text_length(text);
  if (good == text.size()) return;
  reject(
      "{}, line {}: found \"{}\", expected UTF-8, or UTF-16 with a byte-order mark; save it as "
      "UTF-8{}",
      source, first_line + count_lines(text.substr(0, good)), escaped(text.substr(good, 8)),
      advice);
}

std::size_t check_word_lengths(std::string_view text, std::string_view place) {
  constexpr std::size_t kLookAhead = 8;  // A boundary is only seen with the character after it.
  std::size_t checked = 0;
  while (text.size() - checked > kLongestWord + kLookAhead) {
    const std::size_t boundary =
        last_word_boundary(text.substr(checked, kLongestWord + kLookAhead), 0, false);
    if (boundary == 0)
      reject("{}: one word goes on for over {}, which is the limit", place,
             format_bytes(kLongestWord));
    checked += boundary;
  }
  return checked;
}

void TextPiece::clean() {
  check_text(bytes, source, first_line, kRawAdvice);
  std::size_t size = std::min(bytes.find("\r\n"), bytes.size());
  for (std::size_t at = size; at < bytes.size(); ++at) {
    if (bytes[at] != '\r' || bytes[at + 1] != '\n') bytes[size++] = bytes[at];
  }
  bytes.resize(size);
}

TextReader::TextReader(const Path& path, const TextOptions& options)
    : TextReader(options.raw ? open_input(path, options) : as_utf8(open_input(path, options)),
                 options, cut_at_space) {}

TextReader::TextReader(std::shared_ptr<Input> input, const TextOptions& options, CutFinder find_cut)
    : input_(std::move(input)),
      raw_(options.raw),
      limits_words_(options.rules.checks_content),
      find_cut_(std::move(find_cut)) {}

std::optional<TextPiece> TextReader::next() {
  std::string_view bytes;
  std::size_t cut = 0;
  for (std::size_t searched = 0, checked = 0; cut == 0; searched = bytes.size()) {
    bytes = input_->peek(searched + kPieceBytes);
    if (bytes.empty()) return std::nullopt;
    // A binary file may have no place to cut it, and need not be read to its end to be refused.
    if (!raw_ && bytes.find('\0', searched) != std::string_view::npos)
      check_text(bytes, input_->name(), line_, kRawAdvice);
    const bool has_ended = bytes.size() < searched + kPieceBytes;
    cut = has_ended ? bytes.size() : find_cut_(bytes, searched);
    if (bytes.size() <= kLongestWord) continue;
    const std::string place = fmt::format("{}, line {}", input_->name(), line_);
    if (limits_words_) checked += check_word_lengths(bytes.substr(checked), place);
    if (cut == 0 && bytes.size() > kLongestPiece) {
      reject("{}: the text goes on for over {} with no place to cut it, which is the limit", place,
             format_bytes(kLongestPiece));
    }
  }
  TextPiece piece{std::string(bytes.substr(0, cut)), input_->name(), line_,
                  std::exchange(is_first_, false)};
  input_->skip(cut);
  piece.is_last = input_->peek().empty();
  line_ += count_lines(piece.bytes);
  return piece;
}

}  // namespace kiln
