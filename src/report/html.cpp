#include "report/html.h"

#include <fmt/core.h>

#include "system/utf8.h"

namespace kiln::report {

std::string html_text(std::string_view bytes) {
  std::string html;
  for (const char c : repaired_utf8(bytes)) {
    if (std::string_view("&<>\"'").find(c) != std::string_view::npos) {
      html += fmt::format("&#{};", int{c});
    } else if (static_cast<unsigned char>(c) < ' ' && c != '\n' && c != '\t') {
      // Unicode has a visible picture for each control character.
      html += fmt::format("&#{};", 0x2400 + c);
    } else {
      html += c;
    }
  }
  return html;
}

std::string colour_class(std::size_t run) {
  constexpr std::size_t kColours = 8;
  return fmt::format("c{}", run % kColours);
}

}  // namespace kiln::report
