#include "cli/terminal_output.h"

#include <editline/readline.h>
#include <unistd.h>

#include <cstdio>

#include "system/terminal.h"
#include "system/utf8.h"

namespace kiln::cli {
namespace {

struct EscapedStream {
  FILE* terminal;
  Utf8Stream characters{};  ///< A buffer may end within a character.
};

ssize_t write_escaped(void* cookie, const char* bytes, std::size_t size) {
  auto& stream = *static_cast<EscapedStream*>(cookie);
  const std::string shown = with_controls_escaped(stream.characters.push({bytes, size}));
  const bool is_written =
      std::fputs(shown.c_str(), stream.terminal) >= 0 && std::fflush(stream.terminal) == 0;
  return is_written ? static_cast<ssize_t>(size) : 0;
}

}  // namespace

void escape_controls_on_stdout() {
  if (isatty(STDOUT_FILENO) == 0) return;
  rl_outstream = stdout;  // The line editor moves the cursor, so it keeps the terminal itself.
  // The last flush comes after the destructors of statics, so this is never freed.
  static auto* const stream = new EscapedStream{stdout};
  FILE* escaped = fopencookie(stream, "w", {nullptr, write_escaped, nullptr, nullptr});
  if (escaped == nullptr) throw std::bad_alloc();
  std::setvbuf(escaped, nullptr, _IOLBF, 0);
  stdout = escaped;
}

}  // namespace kiln::cli
