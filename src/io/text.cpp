#include "io/text.h"

#include <iconv.h>

#include <algorithm>

#include "core/check.h"
#include "core/host_tensor.h"

namespace kiln {
namespace {

constexpr std::string_view kUtf8Mark = "\xef\xbb\xbf";

[[noreturn]] void reject_after(const MappedFile& file, std::string_view good_text,
                               std::string_view encoding) {
  reject("{}, line {}: expected {} text or an llm.c token shard; save text as UTF-8 ({})",
         file.name(), 1 + std::count(good_text.begin(), good_text.end(), '\n'), encoding,
         file.opening());
}

std::string from_utf16(const MappedFile& file) {
  const std::unique_ptr<void, int (*)(iconv_t)> converter(iconv_open("UTF-8", "UTF-16"),
                                                          iconv_close);
  std::string utf8(file.size() / 2 * 3, '\0');
  char* from = file.view(0, {file.size()}, DType::kU8).as<char>();
  char* to = utf8.data();
  std::size_t from_left = file.size();
  std::size_t to_left = utf8.size();
  iconv(converter.get(), &from, &from_left, &to, &to_left);
  utf8.resize(utf8.size() - to_left);
  if (from_left != 0) reject_after(file, utf8, "UTF-16");
  return utf8;
}

/// The length of the well-formed multi-byte character that `text` starts with, or 0.
std::size_t character_length(std::string_view text) {
  const auto byte = [&](std::size_t i) { return static_cast<unsigned char>(text[i]); };
  const unsigned lead = byte(0);
  const std::size_t length = 2 + (lead >= 0xe0 ? 1 : 0) + (lead >= 0xf0 ? 1 : 0);
  if (lead < 0xc2 || lead > 0xf4 || text.size() < length) return 0;
  for (std::size_t i = 1; i < length; ++i) {
    if ((byte(i) & 0xc0U) != 0x80) return 0;
  }
  const bool overlong = (lead == 0xe0 && byte(1) < 0xa0) || (lead == 0xf0 && byte(1) < 0x90);
  const bool no_character = (lead == 0xed && byte(1) > 0x9f) || (lead == 0xf4 && byte(1) > 0x8f);
  return overlong || no_character ? 0 : length;
}

/// NUL counts as a fault too: it means a binary file, or UTF-16 with no mark.
void check_utf8(const MappedFile& file, std::string_view text) {
  for (std::size_t at = 0; at < text.size();) {
    const bool ascii = static_cast<signed char>(text[at]) > 0;
    const std::size_t length = ascii ? 1 : character_length(text.substr(at));
    if (length == 0) reject_after(file, text.substr(0, at), "UTF-8");
    at += length;
  }
}

Tensor copy_with_lf(std::string_view text) {
  const Tensor copy = host_tensor({std::ssize(text)}, DType::kU8);
  auto* bytes = copy.as<char>();
  int64_t size = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (text.substr(at, 2) != "\r\n") bytes[size++] = text[at];
  }
  return copy.slice(0, size);
}

}  // namespace

Tensor read_text(const MappedFile& file) {
  std::string_view text = file.text();
  std::string converted;
  if (text.starts_with("\xff\xfe") || text.starts_with("\xfe\xff")) {
    converted = from_utf16(file);
    text = converted;
  }
  if (text.starts_with(kUtf8Mark)) text.remove_prefix(kUtf8Mark.size());
  if (text.empty()) return {};
  check_utf8(file, text);
  if (!converted.empty() || text.find("\r\n") != std::string_view::npos) return copy_with_lf(text);
  return file.view(file.size() - std::ssize(text), {std::ssize(text)}, DType::kU8);
}

}  // namespace kiln
