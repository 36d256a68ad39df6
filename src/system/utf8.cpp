#include "system/utf8.h"

#include <utility>

namespace kiln {
namespace {

constexpr char32_t kReplacement = 0xfffd;
constexpr std::string_view kReplacementBytes = "\xef\xbf\xbd";

bool leads_several(unsigned byte) { return byte >= 0xc2 && byte <= 0xf4; }

/// The second byte rules out overlong forms, surrogates and what lies past U+10FFFF.
bool may_follow(unsigned lead, unsigned second) {
  return (lead != 0xe0 || second >= 0xa0) && (lead != 0xf0 || second >= 0x90) &&
         (lead != 0xed || second <= 0x9f) && (lead != 0xf4 || second <= 0x8f);
}

}  // namespace

bool is_continuation(char byte) { return (static_cast<unsigned char>(byte) & 0xc0U) == 0x80; }

Character first_character(std::string_view text) {
  const auto byte = [&](std::size_t i) -> unsigned { return static_cast<unsigned char>(text[i]); };
  const unsigned lead = byte(0);
  if (lead < 0x80) return {lead, 1, true};
  if (!leads_several(lead)) return {kReplacement, 1, false};
  const std::size_t length = 2 + (lead >= 0xe0 ? 1 : 0) + (lead >= 0xf0 ? 1 : 0);
  char32_t code = lead & (0x7fU >> length);
  for (std::size_t i = 1; i < length; ++i) {
    if (i == text.size() || !is_continuation(text[i]) || !may_follow(lead, byte(1)))
      return {kReplacement, i, false};
    code = (code << 6U) | (byte(i) & 0x3fU);
  }
  return {code, length, true};
}

std::size_t text_length(std::string_view text) {
  std::size_t at = 0;
  while (at < text.size()) {
    if (static_cast<signed char>(text[at]) > 0) {
      ++at;
      continue;
    }
    const Character character = first_character(text.substr(at));
    if (!character.valid || character.code == 0) break;
    at += character.length;
  }
  return at;
}

std::string Utf8Stream::push(std::string_view bytes) {
  const std::string all = std::exchange(held_, {}).append(bytes);
  std::string whole;
  for (std::string_view rest = all; !rest.empty();) {
    const Character character = first_character(rest);
    if (!character.valid && character.length == rest.size() &&
        leads_several(static_cast<unsigned char>(rest[0]))) {
      held_ = rest;
    } else {
      whole += character.valid ? rest.substr(0, character.length) : kReplacementBytes;
    }
    rest.remove_prefix(character.length);
  }
  return whole;
}

std::string Utf8Stream::finish() {
  return std::string(std::exchange(held_, {}).empty() ? "" : kReplacementBytes);
}

std::string repaired_utf8(std::string_view bytes) {
  Utf8Stream stream;
  const std::string whole = stream.push(bytes);
  return whole + stream.finish();
}

}  // namespace kiln
