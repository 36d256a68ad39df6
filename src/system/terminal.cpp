#include "system/terminal.h"

#include <fmt/format.h>

#include "system/utf8.h"

namespace kiln {

std::string with_controls_escaped(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const Character character = first_character(text);
    const auto code = static_cast<uint32_t>(character.code);
    const auto is_within = [&](uint32_t low, uint32_t high) { return code >= low && code <= high; };
    const bool is_layout = code == '\n' || code == '\t' || text.starts_with("\r\n");
    const bool is_control = code < ' ' || is_within(0x7f, 0x9f) || is_within(0x2028, 0x202e) ||
                            is_within(0x2066, 0x2069);
    shown += is_control && !is_layout ? fmt::format("\\u{:04x}", code) : utf8_of(character.code);
    text.remove_prefix(character.length);
  }
  return shown;
}

}  // namespace kiln
