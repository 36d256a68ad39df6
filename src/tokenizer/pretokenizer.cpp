#include "tokenizer/pretokenizer.h"

#include <algorithm>
#include <array>
#include <cstdint>

#include "system/utf8.h"

namespace kiln {
namespace {

enum Class : std::uint8_t { kL, kN, kS, kO };  // Letter, number, space, other.

struct Run {
  char32_t first;
  Class kind;
};
constexpr Run kRuns[] = {
#include "tokenizer/unicode_table.inc"
};

constexpr Class class_of(char32_t code) {
  return std::prev(
             std::upper_bound(std::begin(kRuns), std::end(kRuns), code,
                              [](char32_t wanted, const Run& run) { return wanted < run.first; }))
      ->kind;
}

constexpr auto kAscii = [] {
  std::array<Class, 128> classes{};
  for (char32_t code = 0; code < classes.size(); ++code) classes[code] = class_of(code);
  return classes;
}();

struct Classified {
  Class kind;
  std::size_t length;
};

Classified classify(std::string_view text, std::size_t at) {
  if (const auto byte = static_cast<unsigned char>(text[at]); byte < kAscii.size())
    return {kAscii[byte], 1};
  const Character character = first_character(text.substr(at));
  return {class_of(character.code), character.length};
}

std::size_t contraction_length(std::string_view text) {
  for (const std::string_view contraction : {"'s", "'t", "'re", "'ve", "'m", "'ll", "'d"}) {
    if (text.starts_with(contraction)) return contraction.size();
  }
  return 0;
}

}  // namespace

std::size_t word_length(std::string_view text) {
  if (const std::size_t length = text[0] == '\'' ? contraction_length(text) : 0) return length;
  // A leading space joins a word of any class, spaces included.
  std::size_t end = text[0] == ' ' && text.size() > 1 ? 1 : 0;
  const Class kind = classify(text, end).kind;
  std::size_t last = 0;
  while (end < text.size()) {
    const Classified next = classify(text, end);
    // Spaces before a word leave it their last.
    if (next.kind != kind) return kind == kS && last > 0 ? last : end;
    last = end;
    end += next.length;
  }
  return end;
}

std::size_t last_word_boundary(std::string_view text, std::size_t from, bool only_at_spaces) {
  constexpr std::size_t kLongestCharacter = 4;
  if (text.size() <= kLongestCharacter) return 0;
  for (std::size_t at = text.size() - kLongestCharacter; at > 0 && at >= from; --at) {
    if (is_continuation(text[at])) continue;
    std::size_t start = at - 1;
    while (start > 0 && at - start < kLongestCharacter && is_continuation(text[start])) --start;
    const Classified before = classify(text, start);
    const Class after = classify(text, at).kind;
    if (start + before.length != at || before.kind == kS || before.kind == after) continue;
    // After punctuation, a letter may continue a contraction.
    if (after == kS || (!only_at_spaces && before.kind != kO)) return at;
  }
  return 0;
}

}  // namespace kiln
