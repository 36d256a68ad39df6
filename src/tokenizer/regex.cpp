#include "tokenizer/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>

#include "core/check.h"
#include "system/utf8.h"
#include "tokenizer/new_characters.h"

namespace kiln {
namespace {

template <class T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

/// What PCRE2 needs on each thread that matches.
struct Scratch {
  Scratch() {
    // A pattern may step back over a run of millions of spaces, which the default limit forbids.
    pcre2_set_match_limit(context.get(), UINT32_MAX);
    pcre2_jit_stack_assign(context.get(), nullptr, stack.get());
  }

  Owned<pcre2_match_data> data{pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
  Owned<pcre2_match_context> context{pcre2_match_context_create(nullptr), pcre2_match_context_free};
  Owned<pcre2_jit_stack> stack{pcre2_jit_stack_create(32 << 10, 64 << 20, nullptr),
                               pcre2_jit_stack_free};
  const PCRE2_SIZE* offsets = pcre2_get_ovector_pointer(data.get());
};

std::string message_of(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

/// The start of `rest`, if the two dialects read it differently. These are escapes other than
/// general categories and a few simple ones, option switches, classes within classes, and counts
/// that are open below or followed by a plus.
std::string_view foreign_syntax(std::string_view rest, bool in_class) {
  static const Regex escape(
      R"(\A\\(?![pP]\{[LMNPSZC][a-z]?\}|[sSdDrntf[:punct:] ]|x\{|x[0-7][[:xdigit:]]).(\{\w*\})?)");
  static const Regex inside(R"(\A(\[|&&))");
  static const Regex outside(
      R"(\A(\(\?(?!i?:|<?[=!]|>).|\(\*|\{,|\{\d+,?\d*\}\+|\{\d+\}\?|\[\^?\]))");
  const Regex& kind = in_class ? inside : outside;
  const auto found = Regex::Matches(rest[0] == '\\' ? escape : kind, rest.substr(0, 32)).next();
  return rest.substr(0, found ? found->end : 0);
}

}  // namespace

Regex::Regex(std::string pattern, const std::string& source)
    : pattern_(std::move(pattern)), has_classes_(pattern_.find(R"(\p{)") != std::string::npos) {
  int error = 0;
  PCRE2_SIZE offset = 0;
  pcre2_code* code = pcre2_compile(
      reinterpret_cast<PCRE2_SPTR>(pattern_.data()), pattern_.size(),
      PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C, &error, &offset, nullptr);
  if (code == nullptr) reject("{}: cannot compile its pattern: {}", source, message_of(error));
  code_ = std::shared_ptr<pcre2_code>(code, pcre2_code_free);
  // Where there is no JIT, PCRE2 interprets the pattern.
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);
}

Regex Regex::literal(std::string_view text) {
  std::string pattern;
  for (const char c : text) {
    if (std::string_view(R"(\^$.|?*+()[]{})").find(c) != std::string_view::npos) pattern += '\\';
    pattern += c;
  }
  return Regex(pattern);
}

Regex Regex::from_oniguruma(std::string_view pattern, const std::string& source) {
  std::string translated;
  for (bool in_class = false; !pattern.empty();) {
    if (const std::string_view foreign = foreign_syntax(pattern, in_class); !foreign.empty())
      reject("{}: its pattern has {}, which kiln does not read", source, foreign);
    const std::string_view next = pattern.substr(0, pattern[0] == '\\' ? 2 : 1);
    if (next == "[" || next == "]") in_class = next == "[";
    // PCRE2's own \s also takes U+180E, which Unicode no longer counts as a space.
    if (next == R"(\s)" || next == R"(\S)") {
      translated += next == R"(\s)" ? R"(\p{White_Space})" : R"(\P{White_Space})";
    } else {
      translated += next;
    }
    pattern.remove_prefix(next.size());
  }
  return Regex(translated, source);
}

bool Regex::occurs_in(std::string_view text) const {
  return Matches(*this, text).next().has_value();
}

Regex::Matches::Matches(const Regex& regex, std::string_view text) : regex_(regex), text_(text) {
  const auto replace = [&](std::size_t at, std::string_view with) {
    if (repaired_.empty()) text_ = repaired_ = text;
    with.copy(&repaired_[at], with.size());
  };
  for (std::size_t at = ascii_length(text); at < text.size(); at += ascii_length(text.substr(at))) {
    const Character character = first_character(text.substr(at));
    if (!character.valid) {
      replace(at++, "\x01");
      continue;
    }
    const std::string_view stand_in = regex.has_classes_ ? older_stand_in(character.code) : "";
    if (!stand_in.empty()) replace(at, stand_in);
    at += character.length;
  }
}

std::optional<Regex::Match> Regex::Matches::next() {
  thread_local const Scratch scratch;
  while (at_ < text_.size() || (at_ == text_.size() && last_end_ != at_ && at_ > 0)) {
    const int result = pcre2_match(static_cast<const pcre2_code*>(regex_.code_.get()),
                                   reinterpret_cast<PCRE2_SPTR>(text_.data()), text_.size(), at_,
                                   PCRE2_NO_UTF_CHECK, scratch.data.get(), scratch.context.get());
    if (result == PCRE2_ERROR_NOMATCH) break;
    if (result < 0) reject("the tokenizer's pattern fails on this text: {}", message_of(result));
    const Match match{scratch.offsets[0], scratch.offsets[1]};
    if (match.end != last_end_) {
      at_ = last_end_ = match.end;
      return match;
    }
    // An empty match right after another does not count.
    at_ += first_character(text_.substr(at_)).length;
  }
  return std::nullopt;
}

}  // namespace kiln
