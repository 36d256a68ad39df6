#include "tokenizer/jinja/text.h"

#include <cstring>

#include "core/check.h"
#include "system/utf8.h"

namespace kiln::jinja {
namespace {

thread_local std::size_t units_left = SIZE_MAX;

void pay_for_growth(const Text& text, std::size_t more) {
  if (text.size() + more > kLargestValue)
    reject("a string grows beyond {} MiB, which is the limit", kLargestValue >> 20);
  spend(more);
}

}  // namespace

Budget::Budget(std::size_t units) { units_left = units; }
Budget::~Budget() { units_left = SIZE_MAX; }

void spend(std::size_t units) {
  if (units > units_left) reject("the template does more work than the limit allows");
  units_left -= units;
}

void Text::append(std::string_view text, Origin origin) {
  pay_for_growth(*this, text.size());
  bytes += text;
  origins.append(text.size(), origin);
}

void Text::append(const Text& other, std::size_t begin, std::size_t end) {
  const std::size_t count = std::min(end, other.size()) - begin;
  pay_for_growth(*this, count);
  bytes.append(other.bytes, begin, count);
  origins.append(other.origins, begin, count);
}

Text Text::part(std::size_t begin, std::size_t end) const {
  Text result;
  result.append(*this, begin, end);
  return result;
}

std::size_t Text::find(std::string_view wanted, std::size_t from) const {
  if (from > size()) return std::string::npos;
  const void* found = memmem(bytes.data() + from, size() - from, wanted.data(), wanted.size());
  const std::size_t at =
      found == nullptr ? std::string::npos : static_cast<const char*>(found) - bytes.data();
  spend(std::min(at, size()) - from + wanted.size());
  return at;
}

std::vector<std::size_t> Text::character_starts() const {
  spend(4 * size());
  std::vector<std::size_t> starts;
  for (std::size_t at = 0; at < size(); ++at) {
    if (!is_continuation(bytes[at])) starts.push_back(at);
  }
  starts.push_back(size());
  return starts;
}

bool is_space(char32_t code) {
  constexpr std::u32string_view kOthers = U"\x85\xa0\x1680\x2028\x2029\x202f\x205f\x3000";
  if (code < 0x80) return (code >= '\t' && code <= '\r') || (code >= 0x1c && code <= ' ');
  return (code >= 0x2000 && code <= 0x200a) || kOthers.find(code) != std::string::npos;
}

std::string_view stripped(std::string_view text, bool left, bool right,
                          const std::string* characters) {
  const auto goes = [&](std::string_view character) {
    spend(characters == nullptr ? 1 : 1 + characters->size());
    return characters == nullptr ? is_space(first_character(character).code)
                                 : characters->find(character) != std::string::npos;
  };
  while (left && !text.empty() && goes(text.substr(0, first_character(text).length)))
    text.remove_prefix(first_character(text).length);
  while (right && !text.empty() && goes(last_character(text)))
    text.remove_suffix(last_character(text).size());
  return text;
}

}  // namespace kiln::jinja
