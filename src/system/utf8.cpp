#include "system/utf8.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "core/check.h"

namespace kiln {
namespace {

constexpr char32_t kReplacement = 0xfffd;
constexpr std::string_view kReplacementBytes = "\xef\xbf\xbd";
constexpr std::size_t kLongestCharacter = 4;

/// The first character's length, which is negative if it is not valid.
std::ptrdiff_t decode(std::string_view text, int32_t& code) {
  return utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &code);
}

/// Whether more bytes could make one character of these. Every range of bytes that UTF-8 allows
/// after a first byte includes the lowest or the highest continuation byte.
bool is_unfinished(std::string_view bytes) {
  if (bytes.size() >= kLongestCharacter) return false;
  int32_t code = 0;
  return decode(std::string(bytes) + "\x80\x80\x80", code) > std::ssize(bytes) ||
         decode(std::string(bytes) + "\xbf\xbf\xbf", code) > std::ssize(bytes);
}

}  // namespace

bool is_continuation(char byte) { return (static_cast<unsigned char>(byte) & 0xc0U) == 0x80; }

Character first_character(std::string_view text) {
  int32_t code = 0;
  if (const std::ptrdiff_t length = decode(text, code); length > 0)
    return {static_cast<char32_t>(code), static_cast<std::size_t>(length), true};
  std::size_t length = 1;
  while (length < text.size() && is_unfinished(text.substr(0, length + 1))) ++length;
  return {kReplacement, length, false};
}

std::string_view last_character(std::string_view text) {
  for (std::size_t length = 2; length <= std::min(text.size(), kLongestCharacter); ++length) {
    const std::string_view end = text.substr(text.size() - length);
    if (int32_t code = 0; decode(end, code) == std::ssize(end)) return end;
  }
  return text.substr(text.size() - 1);
}

std::string utf8_of(char32_t code) {
  std::array<uint8_t, kLongestCharacter> bytes{};
  const std::ptrdiff_t length = utf8proc_encode_char(static_cast<int32_t>(code), bytes.data());
  return {bytes.begin(), bytes.begin() + length};
}

std::size_t ascii_length(std::string_view text) {
  std::size_t at = 0;
  for (uint64_t eight = 0; at + sizeof eight <= text.size(); at += sizeof eight) {
    std::memcpy(&eight, &text[at], sizeof eight);
    if ((eight & 0x8080808080808080U) != 0) break;
  }
  while (at < text.size() && static_cast<unsigned char>(text[at]) < 0x80) ++at;
  return at;
}

std::size_t utf8_length(std::string_view text) {
  std::size_t at = 0;
  while ((at += ascii_length(text.substr(at))) < text.size()) {
    int32_t code = 0;
    const std::ptrdiff_t length = decode(text.substr(at), code);
    if (length < 0) break;
    at += static_cast<std::size_t>(length);
  }
  return at;
}

void require_utf8(std::string_view text, std::string_view what) {
  if (const std::size_t valid = utf8_length(text); valid < text.size())
    reject("{} is not UTF-8 from byte {} on", what, valid);
}

std::size_t text_length(std::string_view text) {
  return utf8_length(text.substr(0, text.find('\0')));
}

std::string Utf8Stream::push(std::string_view bytes) {
  const std::string all = std::exchange(held_, {}).append(bytes);
  std::string whole;
  for (std::string_view rest = all; !rest.empty();) {
    const Character character = first_character(rest);
    if (!character.valid && is_unfinished(rest)) {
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
