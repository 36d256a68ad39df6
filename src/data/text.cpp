#include "data/text.h"

#include <algorithm>
#include <utility>

#include "core/parse.h"
#include "system/json.h"
#include "system/log.h"
#include "system/utf8.h"
#include "tokenizer/pretokenizer.h"

namespace kiln {
namespace {

constexpr std::size_t kPieceBytes = 256 << 10;
constexpr std::size_t kLongestPiece = 256 << 20;
constexpr std::string_view kBlanks = " \t\r\n";

int64_t count_lines(std::string_view text) { return std::count(text.begin(), text.end(), '\n'); }

TextFormat format_by_name(Path path, TextFormat asked = TextFormat::kAuto) {
  if (asked != TextFormat::kAuto) return asked;
  if (path.extension() == ".gz" || path.extension() == ".zst" || path.extension() == ".zstd")
    path = path.stem();
  const std::string extension = lower_case(path.extension().string());
  if (extension == ".jsonl" || extension == ".ndjson" || extension == ".json")
    return TextFormat::kJsonLines;
  return extension == ".txt" || extension == ".md" ? TextFormat::kPlain : TextFormat::kAuto;
}

bool opens_with_brace(std::string_view text) {
  const std::size_t first = text.find_first_not_of(kBlanks);
  return first != std::string_view::npos && text[first] == '{';
}

}  // namespace

void TextPiece::clean() {
  // NUL counts as a fault too: it means a binary file, or UTF-16 with no mark.
  if (const std::size_t good = text_length(bytes); good < bytes.size()) {
    const std::string_view text = bytes;
    reject(
        "{}, line {}: found \"{}\", expected UTF-8, or UTF-16 with a byte-order mark; save it as "
        "UTF-8{}",
        source, first_line + count_lines(text.substr(0, good)), escaped(text.substr(good, 8)),
        is_json ? "" : ", or keep its bytes with --raw");
  }
  std::size_t size = std::min(bytes.find("\r\n"), bytes.size());
  for (std::size_t at = size; at < bytes.size(); ++at) {
    if (bytes[at] != '\r' || bytes[at + 1] != '\n') bytes[size++] = bytes[at];
  }
  bytes.resize(size);
}

void TextPiece::for_each_line(
    const std::function<void(std::string_view, const std::string&)>& body) const {
  std::string_view rest = bytes;
  for (int64_t number = first_line; !rest.empty(); ++number) {
    std::string_view line = take_line(rest);
    // Files that were joined end to end have a mark at each seam.
    if (line.starts_with(kUtf8Mark)) line.remove_prefix(kUtf8Mark.size());
    if (line.find_first_not_of(kBlanks) == std::string_view::npos) continue;
    const std::string place = fmt::format("{}, line {}", source, number);
    if (!opens_with_brace(line) || line[line.find_last_not_of(kBlanks)] != '}') {
      reject("{}: expected one whole JSON object on each line, found \"{}\"", place,
             escaped(line.substr(0, 40)));
    }
    body(line, place);
  }
}

TextReader::TextReader(const Path& path, const TextOptions& options, bool only_at_spaces)
    : raw_(options.raw), only_at_spaces_(only_at_spaces) {
  const TextFormat format = format_by_name(path, options.format);
  input_ = open_input(path, !raw_ || format == TextFormat::kJsonLines);
  unread_.source = input_name(path);
  unread_.is_json = format == TextFormat::kJsonLines ||
                    (format == TextFormat::kAuto && !raw_ && opens_as_json_lines(options.field));
}

bool TextReader::read_more() {
  if (unread_.bytes.size() > kLongestPiece) {
    reject("{}, line {}: one {} goes on for over {}, which is the limit", unread_.source,
           unread_.first_line, unread_.is_json ? "line" : "word", format_bytes(kLongestPiece));
  }
  const std::string_view more = ended_ ? "" : input_->next();
  unread_.bytes += more;
  ended_ = more.empty();
  // A binary file may have no place to cut it, and need not be read to its end to be refused.
  if (!raw_ && more.find('\0') != std::string_view::npos) unread_.clean();
  return !ended_;
}

bool TextReader::opens_as_json_lines(const std::string& field) {
  const std::string& bytes = unread_.bytes;
  while (bytes.size() < kPieceBytes && read_more()) {
  }
  if (!opens_with_brace(bytes)) return false;
  const std::size_t first = bytes.find('{');
  for (std::size_t searched = first; bytes.find('\n', searched) == std::string::npos;) {
    searched = bytes.size();
    if (!read_more()) break;
  }
  std::string_view rest = std::string_view(bytes).substr(first);
  const ParsedJson line = ParsedJson::parse(take_line(rest), nullptr, false);
  return line.contains(field);
}

std::size_t TextReader::last_cut(std::size_t from) const {
  if (!unread_.is_json) return last_word_boundary(unread_.bytes, from, only_at_spaces_);
  const std::size_t newline = std::string_view(unread_.bytes).substr(from).rfind('\n');
  return newline == std::string_view::npos ? 0 : from + newline + 1;
}

std::optional<TextPiece> TextReader::next() {
  std::string& bytes = unread_.bytes;
  std::size_t cut = 0;
  for (std::size_t searched = 0; cut == 0;) {
    if (!read_more()) {
      cut = bytes.size();
      break;
    }
    if (bytes.size() < kPieceBytes) continue;
    cut = last_cut(searched);
    searched = bytes.size();
  }
  if (cut == 0) return std::nullopt;
  TextPiece piece{bytes.substr(0, cut), unread_.source, unread_.first_line,
                  std::exchange(unread_.is_first, false), unread_.is_json};
  bytes.erase(0, cut);
  unread_.first_line += count_lines(piece.bytes);
  return piece;
}

Tensor map_if_clean(const Path& path, const TextOptions& options) {
  if (path == kStdin || !std::filesystem::is_regular_file(path)) return {};
  const MappedFile file(path);
  const std::string_view text = file.text();
  const TextFormat format = format_by_name(path, options.format);
  const bool plain =
      format == TextFormat::kPlain || (format == TextFormat::kAuto && !opens_with_brace(text));
  if (!plain || text.empty() || is_packed_or_marked(text)) return {};
  if (!options.raw &&
      (text_length(text) < text.size() || text.find("\r\n") != std::string_view::npos))
    return {};
  return file.view(0, {file.size()}, DType::kU8);
}

bool is_foreign(const Path& path) {
  if (path.extension() == ".bin" || format_by_name(path) != TextFormat::kAuto) return false;
  const MappedFile file(path);
  const std::string_view opening = file.text().substr(0, 8 << 10);
  return !is_packed_or_marked(opening) &&
         (opening.find('\0') != std::string_view::npos || opening.starts_with("%PDF"));
}

}  // namespace kiln
