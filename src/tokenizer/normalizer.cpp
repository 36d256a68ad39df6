#include "tokenizer/normalizer.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstdlib>

#include "system/utf8.h"

namespace kiln {
namespace {

/// Bytes that are not UTF-8, which only raw text has, stay as they are.
void append_normalized(std::string_view run, Normalizer::UnicodeForm form, std::string& out) {
  const auto options = static_cast<utf8proc_option_t>(
      static_cast<unsigned>(UTF8PROC_STABLE) |
      static_cast<unsigned>(form.composed ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
      (form.compatible ? static_cast<unsigned>(UTF8PROC_COMPAT) : 0U));
  uint8_t* mapped = nullptr;
  const std::ptrdiff_t length =
      utf8proc_map(reinterpret_cast<const uint8_t*>(run.data()), std::ssize(run), &mapped, options);
  const std::unique_ptr<uint8_t, void (*)(void*)> owner(mapped, std::free);
  if (length == UTF8PROC_ERROR_NOMEM) throw std::bad_alloc();
  out += length < 0 ? run : std::string_view(reinterpret_cast<const char*>(mapped), length);
}

/// No form changes an ASCII character or joins it to the one before it. So the library, which is
/// slow, gets only each run of other characters, with the character before the run.
std::string in_form(std::string_view text, Normalizer::UnicodeForm form) {
  std::string out;
  out.reserve(text.size());
  for (std::size_t ascii = 0; (ascii = ascii_length(text)) < text.size();) {
    const std::size_t begin = ascii == 0 ? 0 : ascii - 1;
    // U+11A7 joins nothing either, but utf8proc 2.8 drops it after a Hangul syllable.
    std::size_t end = ascii + 1;
    while (end < text.size() && static_cast<unsigned char>(text[end]) >= 0x80 &&
           !text.substr(end).starts_with("\u11a7"))
      ++end;
    out += text.substr(0, begin);
    append_normalized(text.substr(begin, end - begin), form, out);
    text.remove_prefix(end);
  }
  return out += text;
}

}  // namespace

std::string replaced(std::string_view text, const Regex& pattern, std::string_view content) {
  std::string out;
  std::size_t done = 0;
  Regex::Matches matches(pattern, text);
  while (const std::optional<Regex::Match> match = matches.next()) {
    out.append(text.substr(done, match->begin - done)).append(content);
    done = match->end;
  }
  return out += text.substr(done);
}

std::string Normalizer::apply(std::string_view text, bool continues) const {
  std::string out(text);
  for (const Step& step : steps) {
    if (const auto* form = std::get_if<UnicodeForm>(&step)) {
      out = in_form(out, *form);
    } else if (const auto* replace = std::get_if<Replace>(&step)) {
      out = replaced(out, replace->pattern, replace->content);
    } else if (!continues && !out.empty()) {
      out.insert(0, std::get<Prepend>(step).text);
    }
  }
  return out;
}

}  // namespace kiln
