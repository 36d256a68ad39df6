#include "tokenizer/jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include "core/check.h"
#include "system/utf8.h"
#include "tokenizer/jinja/text.h"

namespace kiln::jinja {
namespace {

/// Jinja reads all kinds of line end as LF, and leaves out one at the very end.
std::string with_plain_newlines(std::string_view source) {
  std::string text;
  for (std::size_t i = 0; i < source.size(); ++i) {
    if (!source.substr(i).starts_with("\r\n")) text += source[i] == '\r' ? '\n' : source[i];
  }
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  std::vector<Token> run() {
    while (!rest_.empty()) {
      std::size_t at = rest_.find('{');
      while (at != std::string::npos && !is_one_of(at + 1, "{%#")) at = rest_.find('{', at + 1);
      read_text(std::min(at, rest_.size()));
      if (!rest_.empty()) read_tag();
    }
    add(Token::Type::kEnd, "the end");
    return std::move(tokens_);
  }

 private:
  [[nodiscard]] bool is_one_of(std::size_t at, std::string_view set) const {
    return at < rest_.size() && set.find(rest_[at]) != std::string::npos;
  }
  std::string_view take(std::size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    line_ += static_cast<int>(std::count(taken.begin(), taken.end(), '\n'));
    rest_.remove_prefix(taken.size());
    return taken;
  }
  void skip_spaces() { take(rest_.size() - stripped(rest_, true, false).size()); }
  void add(Token::Type type, std::string_view text) {
    tokens_.push_back({type, std::string(text), line_});
  }

  /// The text up to the tag that starts at `length`.
  void read_text(std::size_t length) {
    std::string_view text = rest_.substr(0, length);
    if (is_one_of(length + 2, "-")) {
      text = stripped(text, false, true);
    } else if (is_one_of(length + 1, "%#") && !is_one_of(length + 2, "+")) {
      const std::size_t line_start = text.rfind('\n') + 1;
      const std::size_t done = source_.size() - rest_.size();
      const bool starts_line = line_start > 0 || done == 0 || source_[done - 1] == '\n';
      if (starts_line && stripped(text.substr(line_start), true, false).empty())
        text = text.substr(0, line_start);
    }
    if (!text.empty()) add(Token::Type::kText, text);
    take(length);
  }

  void read_tag() {
    const int first_line = line_;
    const std::string_view open = take(2);
    if (is_one_of(0, "-+")) take(1);
    std::string_view close = "#}";
    if (open == "{#") {
      const std::size_t end = rest_.find(close);
      take(end != std::string::npos && end > 0 && is_one_of(end - 1, "-+") ? end - 1 : end);
    } else {
      close = open == "{{" ? "}}" : "%}";
      add(Token::Type::kSymbol, open);
      read_code(close);
      add(Token::Type::kSymbol, close);
    }
    if (rest_.empty()) reject("line {}: {} is never closed", first_line, open);
    const std::string_view sign = take(is_one_of(0, "-+") ? 1 : 0);
    take(2);
    if (sign == "-") skip_spaces();
    if (sign.empty() && open != "{{" && is_one_of(0, "\n")) take(1);
  }

  void read_code(std::string_view close) {
    int open_braces = 0;
    for (skip_spaces(); !rest_.empty(); skip_spaces()) {
      if (open_braces <= 0 && rest_.substr(is_one_of(0, "-+") ? 1 : 0).starts_with(close)) return;
      if (is_one_of(0, "{}")) open_braces += rest_[0] == '{' ? 1 : -1;
      if (is_one_of(0, "'\"")) {
        add(Token::Type::kString, read_string());
      } else if (is_one_of(0, kDigits)) {
        add(Token::Type::kNumber, take(number_length()));
      } else if (is_one_of(0, kNameLetters)) {
        add(Token::Type::kName, take(rest_.find_first_not_of(kNameLetters)));
      } else {
        const bool is_pair = (is_one_of(0, "=!<>") && is_one_of(1, "=")) ||
                             rest_.starts_with("//") || rest_.starts_with("**");
        add(Token::Type::kSymbol, take(is_pair ? 2 : first_character(rest_).length));
      }
    }
  }

  [[nodiscard]] std::size_t number_length() const {
    const auto after_digits = [&](std::size_t at) {
      return std::min(rest_.find_first_not_of(kDigits, at), rest_.size());
    };
    std::size_t end = after_digits(0);
    // In `a.0.1` the digits are indices.
    if (tokens_.back().text == ".") return end;
    if (is_one_of(end, ".") && is_one_of(end + 1, kDigits)) end = after_digits(end + 1);
    const std::size_t exponent = end + (is_one_of(end + 1, "+-") ? 2 : 1);
    return is_one_of(end, "eE") && is_one_of(exponent, kDigits) ? after_digits(exponent) : end;
  }

  std::string read_string() {
    const int first_line = line_;
    const std::string_view quote = take(1);
    std::string text;
    for (std::string_view next = take(1); next != quote; next = take(1)) {
      if (rest_.empty()) reject("line {}: a string is never closed", first_line);
      text += next == "\\" ? read_escape() : std::string(next);
    }
    return text;
  }

  /// What follows a backslash, by Python's rules.
  std::string read_escape() {
    constexpr std::string_view kNames = "ntrabfv\\'\"\n";
    if (const std::size_t at = kNames.find(rest_[0]); at != std::string::npos) {
      take(1);
      return std::string(std::string_view("\n\t\r\a\b\f\v\\'\"").substr(at, 1));
    }
    const bool is_octal = is_one_of(0, "01234567");
    if (!is_octal && !is_one_of(0, "xuUN")) return "\\";
    const std::size_t most = is_octal ? 3 : 2U << (std::string_view("xuU").find(take(1)) % 4);
    const std::string_view digits = rest_.substr(0, most);
    uint32_t code = 0;
    const std::size_t used =
        std::from_chars(digits.begin(), digits.end(), code, is_octal ? 8 : 16).ptr - digits.begin();
    if ((!is_octal && used != most) || most > 8 || code > 0x10ffff || code >> 11U == 0x1b)
      reject("line {}: kiln cannot read an escape in this string", line_);
    take(used);
    return utf8_of(code);
  }

  static constexpr std::string_view kDigits = "0123456789";
  static constexpr std::string_view kNameLetters =
      "abcdefghijklmnopqrstuvwxyz_ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";

  std::string_view source_, rest_;
  int line_ = 1;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> tokenize(std::string_view source) {
  constexpr std::size_t kLongestSource = 1 << 20;
  if (source.size() > kLongestSource) reject("line 1: a template may have at most 1 MiB");
  if (const std::string_view valid = source.substr(0, utf8_length(source)); valid != source)
    reject("line {}: the text is not UTF-8", 1 + std::count(valid.begin(), valid.end(), '\n'));
  return Lexer(with_plain_newlines(source)).run();
}

}  // namespace kiln::jinja
